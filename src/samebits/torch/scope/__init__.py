"""`reproducible`, and the tables by which it routes each of torch's operations."""

from samebits.torch.scope.opening import reproducible

__all__ = ["reproducible"]
