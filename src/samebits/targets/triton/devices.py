"""Decides what runs compiled calls on a torch device other than the CPU."""

from __future__ import annotations

import warnings

import torch

from samebits.arrays.torch import TORCH
from samebits.targets.eager import Eager
from samebits.targets.target import Target
from samebits.targets.triton.driver import Cuda
from samebits.targets.triton.target import Triton

_OLDEST = (8, 0)


def target_for(device: torch.device) -> Target:
    """The triton target, or with a warning the eager one."""
    if device.type == "meta":  # Its tensors are refused, with an error of their own.
        return Eager(TORCH)
    if device.type != "cuda" or torch.version.hip:
        problem = (
            "it has kernels only for CPUs and NVIDIA GPUs, and has not been checked to give the "
            "same bits on this device. Run `samebits check` to find out"
        )
    elif torch.cuda.get_device_capability(device) < _OLDEST:
        problem = "Triton needs compute capability 8.0 or later"
    else:
        try:
            driver = Cuda(device)
            driver.warm_up()
            return Triton(driver)
        except ImportError as error:
            problem = f"Triton cannot be imported ({error}). Install it with `pip install triton`"
        except Exception as error:  # Triton builds its launcher with the system's C compiler.
            problem = f"Triton cannot run a kernel here ({type(error).__name__}: {error})"
    warnings.warn(
        f"samebits runs one operation at a time on {device}, which is slow: {problem}. "
        "Pass compiled=False to ask for that without this warning.",
        RuntimeWarning,
        stacklevel=2,
    )
    return Eager(TORCH)
