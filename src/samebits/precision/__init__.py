"""Precision policies, and variables that read in the dtype of a scope."""
