"""Drop-in replacements for optax's optimizers. Ours must come last in a chain."""

from samebits.optax.builtin import (
    adafactor,
    adagrad,
    adam,
    adamw,
    from_rule,
    lamb,
    lion,
    rmsprop,
    sgd,
)
from samebits.optax.exchange import from_functional, from_stock, to_functional, to_stock
from samebits.optax.matrices import muon
from samebits.optax.plateau import reduce_on_plateau
from samebits.optax.transform import State, apply_updates

__all__ = [
    "State",
    "adafactor",
    "adagrad",
    "adam",
    "adamw",
    "apply_updates",
    "from_functional",
    "from_rule",
    "from_stock",
    "lamb",
    "lion",
    "muon",
    "reduce_on_plateau",
    "rmsprop",
    "sgd",
    "to_functional",
    "to_stock",
]
