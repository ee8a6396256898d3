"""Makes any JAX function give the same bits eager, under `jit` and on any mesh."""

from samebits.jax.wrapping import reproducible

__all__ = ["reproducible"]
