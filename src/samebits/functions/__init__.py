"""The built-in functions of arrays: one file for each family."""
