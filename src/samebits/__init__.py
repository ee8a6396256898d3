"""Mixed-precision training that gives the same bits on NumPy, PyTorch and JAX."""

from samebits import ops, schedules
from samebits.autodiff.function import function
from samebits.autodiff.vjp import vjp
from samebits.checkpoint import digest, load, save
from samebits.functions.activations import gelu, sigmoid, silu, tanh
from samebits.functions.attention import attention
from samebits.functions.convolution import conv
from samebits.functions.embedding import embedding
from samebits.functions.losses import cross_entropy, cross_entropy_and_grad, linear_cross_entropy
from samebits.functions.norms import layer_norm, rms_norm
from samebits.functions.products import linear, matmul
from samebits.functions.reductions import mean, sum
from samebits.functions.softmax import (
    log_softmax,
    log_softmax_backward,
    logsumexp,
    logsumexp_backward,
    softmax,
    softmax_backward,
    softmin,
    softmin_backward,
)
from samebits.graph.numerics import Numerics
from samebits.optim.ema import EMA, EMAState, ema
from samebits.optim.factory import rule
from samebits.optim.loss_scale import LossScale
from samebits.optim.optimizer import Optimizer
from samebits.optim.rules.adafactor import adafactor
from samebits.optim.rules.adagrad import adagrad
from samebits.optim.rules.adam import adam, adamw
from samebits.optim.rules.lamb import lamb
from samebits.optim.rules.lion import lion
from samebits.optim.rules.muon import muon
from samebits.optim.rules.rmsprop import rmsprop
from samebits.optim.rules.sgd import sgd
from samebits.optim.state import OptimizerState
from samebits.precision.policy import Policy
from samebits.precision.scope import autocast
from samebits.precision.variable import Variable
from samebits.schedules._plateau import Plateau, PlateauState, plateau

__version__ = "0.1.0"

__all__ = [
    "EMA",
    "EMAState",
    "LossScale",
    "Numerics",
    "Optimizer",
    "OptimizerState",
    "Plateau",
    "PlateauState",
    "Policy",
    "Variable",
    "adafactor",
    "adagrad",
    "adam",
    "adamw",
    "attention",
    "autocast",
    "conv",
    "cross_entropy",
    "cross_entropy_and_grad",
    "digest",
    "ema",
    "embedding",
    "function",
    "gelu",
    "lamb",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "lion",
    "load",
    "log_softmax",
    "log_softmax_backward",
    "logsumexp",
    "logsumexp_backward",
    "matmul",
    "mean",
    "muon",
    "ops",
    "plateau",
    "rms_norm",
    "rmsprop",
    "rule",
    "save",
    "schedules",
    "sgd",
    "sigmoid",
    "silu",
    "softmax",
    "softmax_backward",
    "softmin",
    "softmin_backward",
    "sum",
    "tanh",
    "vjp",
]
