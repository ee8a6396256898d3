"""Drop-in replacements for optax's optimizers. Ours must come last in a chain."""

from samebits.optax.builtin import adam, adamw
from samebits.optax.transform import State, apply_updates

__all__ = ["State", "adam", "adamw", "apply_updates"]
