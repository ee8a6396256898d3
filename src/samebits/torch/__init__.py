"""A scope that makes a PyTorch program reproducible, and drop-ins for `torch.optim`."""

import samebits.autodiff.torch  # noqa: F401  (It registers the op that a saved graph may hold.)
from samebits.torch.batches import micro_batches
from samebits.torch.builtin import LAMB, SGD, Adafactor, Adagrad, Adam, AdamW, Lion, Muon, RMSprop
from samebits.torch.ema import EMA
from samebits.torch.exchange import from_functional, to_functional, to_stock
from samebits.torch.optimizer import Optimizer
from samebits.torch.policy import apply_policy
from samebits.torch.recording import record
from samebits.torch.schedulers import ReduceLROnPlateau, ScheduleLR
from samebits.torch.scope import reproducible

__all__ = [
    "EMA",
    "LAMB",
    "SGD",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lion",
    "Muon",
    "Optimizer",
    "RMSprop",
    "ReduceLROnPlateau",
    "ScheduleLR",
    "apply_policy",
    "from_functional",
    "micro_batches",
    "record",
    "reproducible",
    "to_functional",
    "to_stock",
]
