"""The arguments, good and bad, with which torch tests its own optimizers."""

import copy
import functools
import itertools
from unittest import mock

import hypothesis
import pytest
import torch
from torch import nn

import samebits.torch as sbt

from support import assert_same_bits

NAMES = ["Adafactor", "Adagrad", "Adam", "AdamW", "Muon", "RMSprop", "SGD"]
OTHERWISE = {
    "Tensor lr must be 1-element": (TypeError, "lr must be one real number"),
    "does not support complex parameters": (TypeError, "which must be real"),
    "lr as Tensor doesn't work with foreach & not capturable": None,
    "betas must be either both floats or both Tensors": None,
    r"betas\[0\] as a Tensor is not supported for capturable=False and foreach=True": None,
}
"""What torch refuses and we take, or refuse with another class. docs/migrating.md lists these."""


@functools.cache
def database():
    """The import would freeze torch's flags, seed its generator and change Hypothesis's profile."""
    profile = hypothesis.settings.get_current_profile_name()
    with mock.patch("torch.backends.disable_global_flags"), torch.random.fork_rng():
        from torch.testing._internal import common_optimizers
    hypothesis.settings.load_profile(profile)
    return common_optimizers


@pytest.fixture(params=NAMES)
def info(request):
    return next(x for x in database().optim_db if x.name == request.param)


def weights(info, dtype, full):
    shapes = [(3, 4), (4,), (2, 3, 2)] if info.name != "Muon" else [(3, 4), (4, 2)]
    generator = torch.Generator().manual_seed(0)
    return [
        nn.Parameter(torch.randn(shape, dtype=dtype, generator=generator))
        for shape in shapes[: 3 if full else 1 + (info.name == "Adafactor")]
    ]


def fit(opt, steps):
    params = opt.param_groups[0]["params"]
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for p in params:
            p.grad = torch.randn(p.shape, dtype=p.dtype, generator=generator)
        opt.step()
    return params


def assert_moved_alike(info, ours, theirs, start):
    """Muon rounds to bfloat16 on the way, where one bit of difference grows."""
    for p, q, origin in zip(ours, theirs, start, strict=True):
        share = 0.05 if info.name == "Muon" else 1e-6  # A tensor lr is float32 in torch's maths.
        assert (p - q).norm() < share * (q - origin).norm()


def test_every_namesake_is_here():
    assert sorted(x.name for x in database().optim_db if hasattr(sbt, x.name)) == NAMES


def test_steps_are_torchs_and_a_run_moves_between_the_two(info, full):
    dtypes = [torch.float64, torch.complex128][: 1 + (full and info.supports_complex)]
    for case, dtype in itertools.product(info.optim_inputs_func("cpu"), dtypes):
        start = weights(info, dtype, full)
        kinds = info.optim_cls, getattr(sbt, info.name), info.optim_cls
        reference, ours, stock = (kind(copy.deepcopy(start), **case.kwargs) for kind in kinds)
        expected = fit(reference, range(6))
        runs = [(ours, stock, sbt.to_stock), (stock, ours, info.optim_cls.state_dict)]
        for i, (old, new, export) in enumerate(runs):
            for p, q in zip(fit(old, [2 * i, 2 * i + 1]), fit(new, []), strict=True):
                q.detach().copy_(p)
            new.load_state_dict(export(old))
        assert_moved_alike(info, fit(ours, [4, 5]), expected, start)
        for p, q in zip(fit(ours, []), expected, strict=True):
            theirs = {k: x.shape for k, x in reference.state[q].items() if k != "step"}
            assert {k: x.shape for k, x in ours.moments(p).items()} == theirs


def test_torchs_choices_of_implementation_change_no_bit(info, full):
    cases, make = info.optim_inputs_func("cpu"), getattr(sbt, info.name)
    for case, flag in itertools.product(cases if full else cases[:1], ["foreach", "fused"]):
        start = weights(info, torch.float64, full)
        both = (make(copy.deepcopy(start), **case.kwargs | {flag: x}) for x in (False, True))
        assert_same_bits(*(fit(opt, range(2)) for opt in both))


def test_a_half_run_of_torchs_loads_into_small_storages(info):
    case = info.optim_inputs_func("cpu")[0]
    stock = info.optim_cls(weights(info, torch.bfloat16, False), **case.kwargs)
    params = fit(stock, range(2))
    ours = getattr(sbt, info.name)(copied := copy.deepcopy(params), moments="bfloat16")
    ours.load_state_dict(stock.state_dict())
    for p, q in zip(copied, params, strict=True):
        moments = {k: x.float() for k, x in stock.state[q].items() if k != "step"}
        assert_same_bits(ours.moments(p), moments)


def test_schedulers_write_what_they_write_for_torchs(info):
    for makers in info.scheduler_inputs:
        start, runs = weights(info, torch.float64, False), []
        for kind in (getattr(sbt, info.name), info.optim_cls):
            opt = kind(copy.deepcopy(start), lr=0.01)
            schedulers = [make(opt) for make in makers]
            for step in range(12):
                params = fit(opt, [step])
                for x in schedulers:
                    x.step(*[1.0] * isinstance(x, torch.optim.lr_scheduler.ReduceLROnPlateau))
            runs.append(params)
        assert_moved_alike(info, *runs, start)


def test_what_torch_refuses(info):
    for case in info.optim_error_inputs_func("cpu", torch.float32):
        given = case.optimizer_error_input
        params = weights(info, torch.float64, False) if given.params is None else given.params
        make = functools.partial(getattr(sbt, info.name), params, **given.kwargs)
        expected = OTHERWISE.get(given.desc, (case.error_type, "."))
        if expected is None:
            assert fit(opt := make(), [0])[0].isfinite().all()
            assert opt.applied == 1
            continue
        at_step = case.error_on is database().OptimizerErrorEnum.STEP_ERROR
        refused = make().step if at_step else make
        with pytest.raises(expected[0], match=expected[1]):
            refused()
