"""Text that the trained model writes."""

from __future__ import annotations

import numpy as np

import samebits as sb
from samebits.cli import draws, model
from samebits.cli.text import Text

LENGTH = 240
TEMPERATURE = 0.7
_UNIT = 1 << 24
"""Probabilities become integers, whose running sum no order of additions can change."""


def sample(params: model.Params, text: Text) -> bytes:
    """What the model appends to the end of a text."""
    context = len(params["positions"])
    tokens = text.windows(np.array([text.size - context - 1]), context)[1]
    for draw in draws.integers("sample", LENGTH, _UNIT):
        scores = model.logits(params, tokens[:, -context:])[0, -1]
        chances = sb.softmax(scores, temperature=TEMPERATURE, dtype="float32")
        ends = np.cumsum((chances * _UNIT).astype(np.int64))
        token = np.searchsorted(ends, draw * ends[-1] // _UNIT, side="right")
        tokens = np.append(tokens, np.full((1, 1), token, tokens.dtype), axis=1)
    return bytes(tokens[0, context:].tolist())


def printable(data: bytes, encoding: str) -> str:
    """Bytes of UTF-8 as one line for a terminal, with "?" for what is not printable there."""
    line = " ".join(data.decode(errors="replace").split())
    line = "".join(x if x.isprintable() else "?" for x in line)
    return line.encode(encoding, "replace").decode(encoding)
