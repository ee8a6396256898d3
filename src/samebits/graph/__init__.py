"""Graphs: formulas traced once, in an arithmetic that every target can follow to the bit."""

from samebits.graph import powers as powers  # Gives values their `**`.
