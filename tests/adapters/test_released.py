"""A `state_dict` that a release saved opens whole, and its run goes on to the same bits."""

import pathlib

import torch

import samebits as sb
import samebits.torch

SAVED = pathlib.Path(__file__).with_name("state_dict_1.pt")


def advance(weights, opt, steps):
    for _ in range(steps):
        for weight in weights.values():
            weight.grad = weight * 4
        opt.step()
    return sb.digest(samebits.torch.to_functional(opt))


def test_format_1():
    """It holds every storage, a schedule, a loss scale, clipping and an open window."""
    saved = torch.load(SAVED, weights_only=True)
    weights = saved["weights"]
    opt = samebits.torch.AdamW(weights.items())
    opt.load_state_dict(saved["optimizer"])
    assert [advance(weights, opt, steps) for steps in (0, 5)] == saved["digests"]
