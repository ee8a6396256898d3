"""What wraps a model or an optimizer changes no bit, or is reported."""

import contextlib
import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import samebits as sb
import samebits.optax
import samebits.torch as sbt

from support import BF16, STOCHASTIC, assert_same_bits, final, sharding, some, wild


def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).bfloat16()


def checkpointed(module):
    module[1] = checkpoint_wrapper(module[1])
    return module


WRAPPERS = {
    "compiled": lambda x: torch.compile(x, backend="eager"),
    "parallel": torch.nn.DataParallel,
    "both": lambda x: torch.nn.DataParallel(torch.compile(checkpointed(x), backend="eager")),
}


@pytest.mark.parametrize("release", [False, True])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrappers_prefix_changes_neither_noise_nor_overrides(wrapper, release):
    def train(wrap):
        bare = model()
        options = {"overrides": {"1.bias": {"lr": 0.1}}, **STOCHASTIC}
        opt = sbt.AdamW(wrap(bare).named_parameters(), release_gradients=release, **options)
        bare(torch.ones(8, dtype=torch.bfloat16)).sum().backward()
        opt.step()
        return list(bare.parameters())

    assert_same_bits(train(WRAPPERS[wrapper]), train(lambda x: x))


def test_prefixes_in_the_functional_form():
    def identities(*names):
        state = sb.adam().init(dict.fromkeys(names, np.ones(1)))
        return [int(state.identities[name]) for name in names]

    assert identities("_orig_mod.module.a", "_orig_mod.module.b") == identities("a", "b")
    assert identities("module.a", "b") != identities("a", "b")  # That is a child of this name.
    assert sb.adam().init({"module": {"a": np.ones(1)}}).identities["module"][
        "a"
    ] not in identities("a")
    sb.adam(overrides={"_orig_mod.a": {"lr": 0.0}}).init({"_orig_mod.a": np.ones(1)})


def test_a_parameter_outside_the_wrapper_changes_no_other_name():
    weight = torch.ones(1)
    weight.grad = torch.ones(1)
    opt = sbt.SGD([("module.a", weight)], overrides={"a": {"lr": 0.0}})
    opt.add_param_group({"params": [("temperature", torch.ones(1))]})
    opt.step()
    assert weight == 1


def test_a_groups_pattern_must_match_in_that_group():
    (a, b, c, d), changes = model().named_parameters(), {"weight_decay": 0.0}
    with pytest.raises(ValueError, match="matches no parameter"):
        sbt.AdamW([{"params": [a], "overrides": {"*.bias": changes}}, {"params": [b]}])
    opt = sbt.AdamW([{"params": [a]}, {"params": [b]}], overrides={"*.bias": changes})
    with pytest.raises(ValueError, match=r"'\*.gain'\] matches no parameter"):
        opt.add_param_group({"params": [c], "overrides": {"*.gain": changes}})
    opt.add_param_group({"params": [c]})
    opt.add_param_group({"params": [d], "overrides": {"1.*": changes}})
    assert len(opt.param_groups) == 4


@pytest.mark.parametrize(
    "option", [{"max_grad_norm": 1.0}, {"accumulate": 2}, {"seed": 1}], ids=str
)
def test_an_option_of_the_run_on_the_first_group_alone(option):
    a, b, *_ = model().parameters()
    with pytest.raises(ValueError, match="holds for the whole optimizer"):
        sbt.AdamW([{"params": [a], **option}, {"params": [b]}])
    opt = sbt.AdamW([{"params": [a], **option}])
    with pytest.raises(ValueError, match="holds for the whole optimizer"):
        opt.add_param_group({"params": [b]})
    opt.add_param_group({"params": [b], **option})


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"max_grad_norm": 1.0}, "max_grad_norm=1.0 by None"),
        ({"moments": "int8"}, "moments='int8' by 'float32'"),
        ({"lr": sb.schedules.constant(0.1)}, r"lr=constant\(.*\) by a plain rate"),
    ],
)
def test_loading_names_the_options_that_it_replaces(option, message):
    params = list(model().parameters())
    with pytest.warns(RuntimeWarning, match=message):
        sbt.AdamW(params, **option).load_state_dict(sbt.AdamW(params).state_dict())
    sbt.AdamW(params, **option).load_state_dict(sbt.AdamW(params, **option).state_dict())
    sbt.AdamW(params, lr=0.5).load_state_dict(sbt.AdamW(params, **option).state_dict())


@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("overflow", [2, 3])
def test_grad_scaler_drops_the_whole_window_of_an_overflow(overflow, unscales):
    weight, scaler = torch.zeros(2, requires_grad=True), torch.amp.GradScaler("cpu", 4.0)
    opt = sbt.SGD([weight], 1.0, accumulate=2)
    for i in range(6):
        opt.zero_grad()
        scaler.scale(weight.sum() * (math.inf if i == overflow else 10.0**i)).backward()
        if unscales:
            scaler.unscale_(opt)
            torch.nn.utils.clip_grad_value_([weight], 1e9)
        scaler.step(opt)
        scaler.update()
    assert (weight.tolist(), opt.applied, opt.skipped) == ([-110_011 / 2] * 2, 2, 1)
    assert not opt._step_supports_amp_scaling  # Or Lightning would refuse to clip.


def test_grad_scaler_unscales_before_a_wrapper_or_a_hook_looks():
    class Wrapper:
        def __getattr__(self, name):
            return getattr(opt, name)

    weight, scaler, seen = torch.zeros(1, requires_grad=True), torch.amp.GradScaler("cpu"), []
    opt = sbt.SGD([weight], 1.0, accumulate=2)
    opt.register_step_pre_hook(lambda *_: seen.append(weight.grad.item()))
    for _ in range(2):
        opt.zero_grad()
        scaler.scale(weight.sum()).backward()
        scaler.step(Wrapper())
        scaler.update()
    assert (seen, weight.item()) == ([1, 1], -1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_grad_norm": 1.0}, "max_grad_norm"),
        ({"loss_scale": 2.0}, "loss_scale"),
        ({"weights": "stochastic"}, "at random"),
        ({"moments": "int8"}, "at random"),
        ({"overrides": {"0": {"lr": 0.0}}}, "overrides"),
        ({}, None),
    ],
)
def test_zero_is_refused_where_a_share_is_not_enough(options, message):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    with warnings.catch_warnings(action="ignore"):  # It imports what is deprecated.
        from torch.distributed.optim import ZeroRedundancyOptimizer

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        with pytest.raises(ValueError, match=message) if message else contextlib.nullcontext():
            ZeroRedundancyOptimizer(list(model().parameters()), sbt.AdamW, **options)
    finally:
        dist.destroy_process_group()


def update(tx, dtype):
    w = jnp.ones(2, dtype)
    tx.update(w, tx.init(w), w)


def test_multi_steps_around_skipping():
    skipping = samebits.optax.sgd(0.1, skip_nonfinite=True)
    with pytest.warns(RuntimeWarning, match="accumulate="):
        update(optax.MultiSteps(skipping, 2), "float32")
    update(optax.MultiSteps(skipping, 2, should_skip_update_fn=optax.skip_not_finite), "float32")
    update(optax.apply_if_finite(optax.MultiSteps(skipping, 2), 3), "float32")


def test_anything_after_ours_in_a_chain():
    ours, other = samebits.optax.sgd(0.1), optax.scale(0.4)
    for chain in (
        optax.chain(ours, other),
        optax.chain(optax.chain(other, ours), optax.add_decayed_weights(0.1)),
        optax.chain(optax.masked(ours, True), other),
        optax.chain(ours, optax.add_decayed_weights(0.1, mask=True)),
        optax.named_chain(("ours", ours), ("other", other)),
    ):
        with pytest.warns(RuntimeWarning, match="Put samebits last"):
            update(chain, "bfloat16")
        update(chain, "float32")
    update(optax.chain(other, ours), "bfloat16")
    update(optax.chain(optax.masked(ours, True), optax.masked(other, False)), "bfloat16")


def in_shard_map(opt, specs, **options):
    def step(params, grads):
        params, state = opt.step(params, grads, opt.init(params))
        return params, state.grad_norm, state.step

    mesh, out = sharding().mesh, (specs, jax.P(), jax.P())
    return jax.jit(
        jax.shard_map(step, mesh=mesh, in_specs=(specs, specs), out_specs=out, **options)
    )


def test_shard_map_clips_and_skips_by_all_shards(rng):
    opt = sb.sgd(1.0, max_grad_norm=1.0, skip_nonfinite=True)
    step = in_shard_map(opt, {"split": jax.P("x"), "whole": jax.P()})
    params = {"split": np.ones(4, np.float32), "whole": np.ones(3, np.float32)}
    grads = {"split": np.float32([3, 4, 0, 12]), "whole": np.zeros(3, np.float32)}
    assert step(params, grads)[1] == 13
    for grads in (
        {name: wild(rng, x.shape, "float32") for name, x in params.items()},
        {"split": np.float32([1, 2, 3, 4]), "whole": np.float32([5, 6, 7])},
        {"split": np.float32([1, 2, np.inf, 4]), "whole": np.float32([5, 6, 7])},
    ):
        weights, state = final(opt, params, [grads])
        assert_same_bits(step(params, grads), (weights, state.grad_norm, state.step))


def test_shard_map_counts_a_gradient_that_is_not_split_once():
    opt, w, grad = sb.sgd(max_grad_norm=1.0), np.ones(4, np.float32), np.float32([3, 4, 0, 12])

    def norm(weight, grad):
        return opt.step(weight, grad, opt.init(weight))[1].grad_norm[None]

    def mapped(function, *specs):
        return jax.jit(
            jax.shard_map(function, mesh=sharding().mesh, in_specs=specs, out_specs=jax.P("x"))
        )

    assert (mapped(norm, jax.P("x"), jax.P())(np.tile(w, 4), grad) == 13).all()
    gathered = mapped(
        lambda w, g: norm(w, jax.lax.all_gather(g, "x", tiled=True)), jax.P(), jax.P("x")
    )
    with pytest.warns(RuntimeWarning, match="while its weight does not"):
        assert (gathered(w, grad) == 13).all()


def test_shard_map_reports_what_it_cannot_know():
    w = np.ones(4, BF16)
    with pytest.warns(RuntimeWarning, match="check_vma=False"):
        in_shard_map(sb.sgd(max_grad_norm=1.0), jax.P("x"), check_vma=False).trace(w, w)
    with pytest.warns(RuntimeWarning, match="rounding noise"):
        in_shard_map(sb.sgd(weights="stochastic"), jax.P("x")).trace(w, w)
    in_shard_map(sb.sgd(weights="stochastic"), jax.P()).trace(w, w)
    opt = sb.sgd(max_grad_norm=1.0)
    jax.eval_shape(jax.pmap(lambda w: opt.step(w, w, opt.init(w))), w)


@pytest.mark.parametrize("wrap", some([jax.jit, lambda f: f], [jax.jit]))
def test_shard_map_leaves_the_scalars_of_a_state_replicated(wrap):
    opt, w = sb.sgd(0.5, momentum=0.9), np.arange(4, dtype=np.float32)
    state = opt.init(jnp.asarray(w))
    specs = jax.tree.map(lambda x: jax.P("x") if x.shape == w.shape else jax.P(), state)
    ins, outs = (jax.P("x"), jax.P("x"), specs), (jax.P("x"), specs)
    step = jax.shard_map(opt.step, mesh=sharding().mesh, in_specs=ins, out_specs=outs)
    assert_same_bits(wrap(step)(w, w, state), final(opt, w, [w]))
