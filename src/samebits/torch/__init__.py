"""Drop-in replacements for `torch.optim`: change the import and nothing else."""

from samebits.torch.builtin import Adam, AdamW
from samebits.torch.optimizer import Optimizer
from samebits.torch.policy import apply_policy
from samebits.torch.schedulers import ReduceLROnPlateau, ScheduleLR

__all__ = ["Adam", "AdamW", "Optimizer", "ReduceLROnPlateau", "ScheduleLR", "apply_policy"]
