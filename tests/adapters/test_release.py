"""Gradient release, and changing a torch optimizer's storage in mid-run."""

import copy

import pytest
import torch

import samebits as sb
import samebits.torch

from support import SEVEN_BYTES, assert_same_bits


def model():
    torch.manual_seed(0)
    net = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4))).bfloat16()
    net[3].weight = net[0].weight
    net[1].bias.requires_grad_(False)
    return net


def fit(net, opt, steps=6):
    for step in range(steps):
        opt.scale(net(torch.full((2, 8), step + 1.0).bfloat16()).float().square().mean()).backward()
        released = all(p.grad is None for p in net.parameters())
        assert released == opt.param_groups[0]["release_gradients"]
        opt.step()
        net.zero_grad()
    return samebits.torch.to_functional(opt)


@pytest.mark.parametrize(
    "options",
    [
        {"lr": sb.schedules.linear(0.1, 6, 0.0, warmup_steps=2), **SEVEN_BYTES},
        {"accumulate": 2, "loss_scale": 3.0, "skip_nonfinite": False},
        {"overrides": {"*.bias": {"lr": 0.5}}, "weights": "stochastic"},
    ],
)
def test_release_gives_the_bits_of_the_ordinary_step(options):
    results = []
    for release in (False, True):
        net = model()
        results.append(
            fit(
                net,
                samebits.torch.AdamW(net.named_parameters(), release_gradients=release, **options),
            )
        )
    assert_same_bits(*results)


def test_release_survives_copying_loading_and_new_groups():
    def start(release):
        net = model()
        opt = samebits.torch.AdamW(net[0].parameters(), release_gradients=release, **SEVEN_BYTES)
        opt.add_param_group({"params": [*net[1:3].parameters(), net[3].bias], "lr": 0.1})
        return net, opt

    net, opt = start(False)
    fit(net, opt)
    other, releasing = start(True)
    other.load_state_dict(net.state_dict())
    releasing.load_state_dict(opt.state_dict())
    expected, twin = fit(net, opt), copy.deepcopy((other, releasing))
    assert_same_bits(fit(other, releasing), expected)
    assert_same_bits(fit(*twin), expected)


def test_hooks_go_with_their_optimizer():
    net = model()
    samebits.torch.SGD(net.parameters(), release_gradients=True)
    net(torch.ones(8).bfloat16()).sum().backward()
    assert net[0].weight.grad is not None


def test_a_newer_optimizer_takes_the_parameters_over():
    net = model()
    older = samebits.torch.SGD(net.parameters(), release_gradients=True)
    fit(net, samebits.torch.SGD(net.parameters()))
    assert not older.state


def test_a_second_backward_is_refused():
    weight = torch.ones(2, requires_grad=True)
    opt = samebits.torch.SGD([weight], 0.5, release_gradients=True)
    weight.sum().backward()
    with pytest.raises(RuntimeError, match=r"'0' got a second gradient.*accumulate="):
        weight.sum().backward()
    assert (weight.tolist(), opt.applied) == ([0.5, 0.5], 0)


@pytest.mark.parametrize(
    "options", [{"max_grad_norm": 1.0}, {"loss_scale": sb.LossScale()}, {"skip_nonfinite": True}]
)
def test_what_needs_all_gradients_is_refused(options):
    with pytest.raises(ValueError, match="release_gradients=True cannot honour"):
        samebits.torch.AdamW(model().parameters(), release_gradients=True, **options)


def test_convert_is_that_of_the_functional_form():
    net = model()
    net[1].bias.requires_grad_(True)
    opt = samebits.torch.AdamW(net.named_parameters())
    expected = sb.adamw(**SEVEN_BYTES).convert(*fit(net, opt))
    with pytest.raises(ValueError, match="moments must be one of"):
        opt.convert(weights="master24", moments="int4")
    opt.convert(**SEVEN_BYTES)
    assert_same_bits(samebits.torch.to_functional(opt), expected)
    assert fit(net, opt)[1].step == 12
