"""Random numbers that depend on the step and the micro-batch, and not on the process."""

from __future__ import annotations

import hashlib

import numpy as np
import torch
from torch import Tensor

_WORDS = slice(24, 24 + 624 * 8)
"""Where the state of the CPU's generator has the 624 words of its Mersenne Twister."""


def _key(state: Tensor, index: int, size: int) -> bytes:
    return hashlib.shake_128(state.numpy().tobytes() + index.to_bytes(4, "little")).digest(size)


def begin_micro_batch(state: Tensor, index: int, device: torch.device) -> None:
    """Seed the generators from the state that the CPU's had before the step.

    `manual_seed` would read only 32 bits, so the micro-batches of a long run would repeat.
    """
    own = torch.Generator().manual_seed(0).get_state()
    own.numpy()[_WORDS].view(np.uint64)[:] = np.frombuffer(_key(state, index, 624 * 4), "<u4")
    torch.set_rng_state(own)
    _seed(device, state, index)


def end_step(state: Tensor, count: int, device: torch.device) -> None:
    """Leave the CPU's generator one draw after `state`, and seed the device's from that state."""
    torch.set_rng_state(state)
    torch.empty((), dtype=torch.int32, device="cpu").random_()
    _seed(device, state, count)


def _seed(device: torch.device, state: Tensor, index: int) -> None:
    """Outside `reproducible`, an accelerator draws from a generator of its own."""
    if device.type != "cpu":
        generator = torch.Generator(device).manual_seed(
            int.from_bytes(_key(state, index, 8), "little")
        )
        torch.get_device_module(device).set_rng_state(generator.get_state(), device)
