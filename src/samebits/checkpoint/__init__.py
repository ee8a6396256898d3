"""Trees of arrays as bytes."""

from samebits.checkpoint.hashing import digest

__all__ = ["digest"]
