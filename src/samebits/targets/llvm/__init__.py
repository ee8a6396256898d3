"""The llvm target: kernels compiled for the host CPU, with no C compiler."""

from samebits.targets.llvm.plan import Plan
from samebits.targets.llvm.runtime import runtime_for

__all__ = ["Plan", "runtime_for"]
"""All that another target may use, to run plans from its own native code."""
