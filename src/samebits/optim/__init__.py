"""Optimizers: a rule gives the maths, a storage keeps the results, and the step fuses the two."""
