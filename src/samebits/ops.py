"""The functions that a `samebits.rule` may apply to its values, beside Python's operators."""

from samebits.graph.elementary import bias_correction, cos, exp, log, power
from samebits.graph.rounding import round_to
from samebits.graph.value import (
    Value,
    clip,
    is_finite,
    is_nan,
    maximum,
    minimum,
    sign,
    sqrt,
    where,
)

__all__ = [
    "Value",
    "bias_correction",
    "clip",
    "cos",
    "exp",
    "is_finite",
    "is_nan",
    "log",
    "maximum",
    "minimum",
    "power",
    "round_to",
    "sign",
    "sqrt",
    "where",
]
