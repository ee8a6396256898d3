"""Mixed-precision training that gives the same bits on NumPy, PyTorch and JAX."""

from samebits import ops, schedules
from samebits.checkpoint import digest
from samebits.graph.numerics import Numerics
from samebits.optim.factory import rule
from samebits.optim.loss_scale import LossScale
from samebits.optim.optimizer import Optimizer
from samebits.optim.rules.adam import adam, adamw
from samebits.optim.state import OptimizerState
from samebits.schedules._plateau import Plateau, PlateauState, plateau

__version__ = "0.1.0"

__all__ = [
    "LossScale",
    "Numerics",
    "Optimizer",
    "OptimizerState",
    "Plateau",
    "PlateauState",
    "adam",
    "adamw",
    "digest",
    "ops",
    "plateau",
    "rule",
    "schedules",
]
