"""Gradients that do not depend on the number of processes."""

from samebits.torch.batches.loop import micro_batches

__all__ = ["micro_batches"]
