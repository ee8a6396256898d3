"""Trees of arrays as bytes."""

from samebits.checkpoint.hashing import digest
from samebits.checkpoint.loading import load
from samebits.checkpoint.saving import save

__all__ = ["digest", "load", "save"]
