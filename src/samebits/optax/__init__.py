"""Drop-in replacements for optax's optimizers. Ours must come last in a chain."""

from samebits.optax.builtin import adam, adamw
from samebits.optax.plateau import reduce_on_plateau
from samebits.optax.transform import State, apply_updates

__all__ = ["State", "adam", "adamw", "apply_updates", "reduce_on_plateau"]
