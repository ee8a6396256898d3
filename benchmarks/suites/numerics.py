"""What each switch of Numerics buys when it is turned off."""

from functools import partial

import torch
from harness import Race

import samebits as sb
import samebits.torch
from suites.adamw import EIGHT_BYTES, LARGE, parameters


def without(switch):
    numerics = sb.Numerics(**{switch: False}), sb.Numerics()
    loose, exact = (
        samebits.torch.AdamW(parameters(LARGE, torch.bfloat16), numerics=n, **EIGHT_BYTES)
        for n in numerics
    )
    return Race(f"AdamW bf16, 8 bytes, {switch}=False", loose.step, {"ours, exact": exact.step})


def races():
    for switch in ("division_rounding", "pow_precision", "emulate_precision_casts"):
        yield partial(without, switch)
