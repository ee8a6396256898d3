"""The built-in rules. Each is written with `samebits.rule`, as a user's would be."""
