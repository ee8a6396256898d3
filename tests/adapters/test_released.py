"""What a release saved opens whole, and its run goes on to the same bits."""

import pathlib
import pickle

import numpy as np
import torch

import samebits as sb
import samebits.optax
import samebits.torch

SAVED = pathlib.Path(__file__).with_name("state_dict_1.pt")
PICKLES = SAVED.with_name("pickles_1.pkl")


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


def made():
    """What the release pickled into `PICKLES`, beside its `digests`."""
    weights = {"w": np.linspace(-1, 1, 4).astype(np.float16)}
    schedules = sb.schedules.cosine(0.1, 9, 0.0), sb.schedules.wsd(0.1, 9, 0.01)
    options = {"loss_scale": sb.LossScale(4.0), "overrides": {"w": {"weights": "kahan"}}}
    opt = sb.adamw(sb.schedules.join(schedules, [1]), numerics=sb.Numerics(), **options)
    tx = samebits.optax.lion(0.1, mask={"w": False}, plateau=sb.plateau())
    tensors = {"w": torch.tensor(weights["w"])}
    in_torch = samebits.torch.SGD(tensors.items(), schedules[0], momentum=0.9, **options)
    advance(tensors, in_torch, 1)
    return (
        (opt, *opt.step(weights, weights, opt.init(weights))),
        (tx, weights, tx.init(weights)),
        (tensors, in_torch),
    )


def digests(things):
    (opt, weights, state), (tx, params, tx_state), in_torch = things
    return [
        repr(opt),
        sb.digest(opt.step(weights, weights, state)),
        sb.digest(opt.init(weights)),
        sb.digest(tx.update(params, tx_state, params, value=1.0)),
        advance(*in_torch, 1),
    ]


def test_pickles():
    """They name classes and attributes that are otherwise private."""
    data, expected = pickle.loads(PICKLES.read_bytes())
    assert digests(pickle.loads(data)) == expected
    assert digests(pickle.loads(pickle.dumps(made()))) == expected
