"""The functions that a formula may apply to its values, beside Python's operators."""

from samebits.graph.choices import maximum, minimum, where
from samebits.graph.elementary import exp, log
from samebits.graph.powers import bias_correction, power
from samebits.graph.rounding import round_to
from samebits.graph.rows import largest as max
from samebits.graph.rows import row_mean as mean
from samebits.graph.rows import row_sum as sum
from samebits.graph.rows import smallest as min
from samebits.graph.special import erf, expm1, log1p, sigmoid, tanh
from samebits.graph.trigonometry import cos, sin
from samebits.graph.value import (
    Value,
    clip,
    is_finite,
    is_nan,
    sign,
    sqrt,
    stop_gradient,
)

__all__ = [
    "Value",
    "bias_correction",
    "clip",
    "cos",
    "erf",
    "exp",
    "expm1",
    "is_finite",
    "is_nan",
    "log",
    "log1p",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "power",
    "round_to",
    "sigmoid",
    "sign",
    "sin",
    "sqrt",
    "stop_gradient",
    "sum",
    "tanh",
    "where",
]
