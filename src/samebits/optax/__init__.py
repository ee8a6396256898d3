"""Drop-in replacements for optax's optimizers. Ours must come last in a chain."""

from samebits.optax.builtin import adagrad, adam, adamw, from_rule, lion, rmsprop, sgd
from samebits.optax.exchange import from_functional, from_stock, to_functional, to_stock
from samebits.optax.plateau import reduce_on_plateau
from samebits.optax.transform import State, apply_updates

__all__ = [
    "State",
    "adagrad",
    "adam",
    "adamw",
    "apply_updates",
    "from_functional",
    "from_rule",
    "from_stock",
    "lion",
    "reduce_on_plateau",
    "rmsprop",
    "sgd",
    "to_functional",
    "to_stock",
]
