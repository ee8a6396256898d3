"""`samebits.function` and `samebits.vjp`, and the torch op and JAX primitive of every function."""
