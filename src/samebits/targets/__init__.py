"""Targets: the ways to run a graph. None of them knows what the graph computes."""
