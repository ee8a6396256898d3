"""Finds the code that called an operation."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from types import FrameType

import torch

import samebits

_BETWEEN = (
    *(os.path.dirname(package.__file__ or "") + os.sep for package in (torch, samebits)),
    contextlib.__file__,
)


def frames() -> Iterator[FrameType]:
    """This thread's frames, from the innermost."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def callers() -> Iterator[FrameType]:
    """This thread's frames outside torch, samebits and contextlib, from the innermost."""
    return (frame for frame in frames() if not frame.f_code.co_filename.startswith(_BETWEEN))
