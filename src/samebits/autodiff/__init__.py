"""Tasks that torch and JAX can differentiate and compile."""
