"""A run moves between torch, optax and the functional form, and to and from stock optimizers."""

import jax
import numpy as np
import optax
import pytest
import torch

import samebits as sb
import samebits.optax
import samebits.torch
from samebits.arrays import trees

from support import EACH_STORAGE, Backend, as_dtype, assert_same_bits, final, label

TORCH, JAX = Backend("torch", True), Backend("jax", True)


def nested(rng):
    block = {"w": as_dtype(rng.normal(size=(5, 9)), "bfloat16")}
    return {"block": [block], "bias": as_dtype(rng.normal(size=3), "float32")}


def in_torch(params, **options):
    weights = dict(reversed(trees.by_name(TORCH.put(params)).items()))
    return weights, samebits.torch.AdamW(weights.items(), **options)


def torch_steps(weights, opt, gradients):
    for grads in gradients:
        for name, grad in trees.by_name(TORCH.put(grads)).items():
            weights[name].grad = grad
        opt.step()


def optax_steps(tx, params, state, gradients):
    update = jax.jit(tx.update)
    for grads in gradients:
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)
    return params, state


@pytest.mark.parametrize("storage", EACH_STORAGE, ids=label)
def test_fifty_steps_in_torch_and_fifty_in_jax(rng, storage, tmp_path):
    params, gradients = nested(rng), [nested(rng) for _ in range(100)]
    options = {"lr": sb.schedules.linear(0.1, 100, 0.0), "seed": 7, **storage}
    weights, ours = in_torch(params, **options)
    torch_steps(weights, ours, gradients[:50])
    sb.save(tmp_path / "run.safetensors", samebits.torch.to_functional(ours))

    opt, fresh = sb.adamw(**options | {"seed": 0}), JAX.put(params)
    fresh, state = sb.load(tmp_path / "run.safetensors", like=(fresh, opt.init(fresh)))
    for grads in gradients[50:]:
        fresh, state = opt.step(fresh, JAX.put(grads), state)
    assert sb.digest((fresh, state)) == sb.digest(final(sb.adamw(**options), params, gradients))


def test_from_numpy_through_optax_to_torch(rng):
    params, gradients = nested(rng), [nested(rng) for _ in range(9)]
    options = {"weight_decay": 0.1, "weights": "kahan", "moments": "int8", "accumulate": 2}
    options["loss_scale"] = sb.LossScale(growth_interval=2)
    opt, tx = (
        sb.adamw(0.1, **options),
        optax.chain(optax.identity(), samebits.optax.adamw(0.1, **options)),
    )
    early, state = final(opt, params, gradients[:3])
    state = samebits.optax.from_functional(state, like=tx.init(params))
    later, state = optax_steps(tx, early, state, gradients[3:6])
    weights, ours = in_torch(params, lr=0.1, **options)
    samebits.torch.from_functional(ours, later, samebits.optax.to_functional(state))
    torch_steps(weights, ours, gradients[6:])
    assert_same_bits(samebits.torch.to_functional(ours), final(opt, params, gradients))


def test_the_tensor_that_overflowed_keeps_its_name(rng):
    params = nested(rng)
    weights, ours = in_torch(params, skip_nonfinite=True)
    torch_steps(weights, ours, [params | {"bias": np.full(3, np.inf, np.float32)}])
    flat, state = samebits.torch.to_functional(ours)
    assert sorted(flat)[state.first_nonfinite] == "bias"


def test_what_does_not_fit_is_refused_and_changes_nothing(rng):
    params, other = nested(rng), nested(rng)
    weights, ours = in_torch(params)
    like = samebits.optax.adamw(0.1).init(params)
    for given, opt, message in [
        (other | {"extra": other["bias"]}, sb.adamw(), "extra'"),
        (other | {"bias": other["bias"][:2]}, sb.adamw(), r"bias' is float32\[2\]"),
        (other, sb.adamw(moments="int8"), "exp_avg"),
    ]:
        with pytest.raises(ValueError, match=message):
            samebits.torch.from_functional(ours, given, opt.init(given))
        with pytest.raises(ValueError, match=message):
            samebits.optax.from_functional(opt.init(given), like)
    assert not ours.state
    assert_same_bits(dict(sorted(weights.items())), trees.by_name(params))
    with pytest.raises(TypeError, match=r"one of samebits\.torch"):
        samebits.torch.to_functional(torch.optim.Adam(weights.values()))


@pytest.mark.parametrize("inject", [lambda make: make, optax.inject_hyperparams])
def test_to_and_from_stock_optax(rng, inject):
    start, gradients = rng.normal(size=9), rng.normal(size=(9, 9))
    with jax.enable_x64():
        rate = lambda step: 0.5 ** (3.0 + step)  # noqa: E731
        stock, ours = (
            inject(optax.adamw)(rate, weight_decay=rate),
            samebits.optax.adamw(rate, weight_decay=rate),
        )
        expected, _ = optax_steps(stock, start, stock.init(start), gradients)
        params, state = optax_steps(stock, start, stock.init(start), gradients[:3])
        state = samebits.optax.from_stock(ours, state, params)
        params, state = optax_steps(ours, params, state, gradients[3:6])
        state = samebits.optax.to_stock(ours, state, params, like=stock.init(params))
        np.testing.assert_allclose(
            optax_steps(stock, params, state, gradients[6:])[0], expected, rtol=1e-9
        )


def test_stock_states_of_half_weights_and_what_optax_cannot_hold(rng):
    params = JAX.put(nested(rng))
    stock, ours = optax.adam(0.1), samebits.optax.adam(0.1, moments="int8")
    _, before = optax_steps(stock, params, stock.init(params), [params])
    state = samebits.optax.from_stock(ours, before, params)
    assert jax.tree.structure(state) == jax.tree.structure(ours.init(params))
    after = samebits.optax.to_stock(ours, state, params, like=before)
    for new, old in zip(*map(jax.tree.leaves, (after, before)), strict=True):
        assert new.dtype == old.dtype
        np.testing.assert_allclose(np.float32(new), np.float32(old), rtol=0.25)

    _, state = ours.update(params | {"bias": None}, state, params)
    with pytest.raises(ValueError, match=r"'bias'.*at step 1 of 2"):
        samebits.optax.to_stock(ours, state, params, like=before)
    with pytest.raises(TypeError, match="not a chain"):
        samebits.optax.from_stock(optax.chain(ours), before, params)


def test_a_stock_state_keeps_our_names_and_cannot_restart_a_schedule():
    model = torch.nn.Linear(2, 2)
    stock = torch.optim.SGD(model.named_parameters(prefix="module"), 0.5, 0.9, weight_decay=1)
    for p in model.parameters():
        p.grad = torch.zeros_like(p)
    ours = samebits.torch.SGD(model.named_parameters(), overrides={"bias": {"weight_decay": 0}})
    ours.load_state_dict(stock.state_dict())
    before = [p.clone() for p in model.parameters()]
    ours.step()
    assert_same_bits([model.weight, model.bias], [before[0] / 2, before[1]])

    stock.step()
    scheduled = samebits.torch.SGD(model.parameters(), sb.schedules.constant(0.1, 5), 0.9)
    with pytest.raises(ValueError, match="no count of steps"):
        scheduled.load_state_dict(stock.state_dict())


def test_to_stock_leaves_the_loss_scale_as_it_is():
    weight = torch.nn.Parameter(torch.ones(3))
    weight.grad, optimizer = torch.ones(3), samebits.torch.AdamW([weight], loss_scale=4.0)
    optimizer.step()
    optimizer.param_groups[0]["loss_scale"] = 8.0
    samebits.torch.to_stock(optimizer)
    assert optimizer.loss_scale == 4.0
