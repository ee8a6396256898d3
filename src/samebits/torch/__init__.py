"""Drop-in replacements for `torch.optim`: change the import and nothing else."""

import samebits.autodiff.torch  # noqa: F401  (It registers the op that a saved graph may hold.)
from samebits.torch.builtin import SGD, Adagrad, Adam, AdamW, Lion, RMSprop
from samebits.torch.exchange import from_functional, to_functional, to_stock
from samebits.torch.optimizer import Optimizer
from samebits.torch.policy import apply_policy
from samebits.torch.schedulers import ReduceLROnPlateau, ScheduleLR

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lion",
    "Optimizer",
    "RMSprop",
    "ReduceLROnPlateau",
    "ScheduleLR",
    "apply_policy",
    "from_functional",
    "to_functional",
    "to_stock",
]
