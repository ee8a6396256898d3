"""The xla target: programs on JAX arrays, traced or not."""
