"""Every rule: the same bits under every storage and in every form, and the maths of its peer."""

import functools

import jax
import numpy as np
import optax
import pytest
import torch

import samebits as sb
import samebits.optax
import samebits.torch

from support import (
    EVERY_MOMENT,
    NATIVE,
    REFERENCE,
    RULES,
    SEVEN_BYTES,
    STORAGES,
    Backend,
    as_dtype,
    assert_backends_agree,
    assert_same_bits,
    final,
    label,
    problem,
)

TORCH_NAMES = {name.lower(): name for name in samebits.torch.__all__}


def turns():
    """Every rule under every storage. Without --full, a third of them, in which each has a turn."""
    for i, rule in enumerate(RULES):
        for j, storage in enumerate(STORAGES):
            marks = () if (i + j + j // 3) % 3 == 0 else pytest.mark.full
            yield pytest.param(rule, storage, marks=marks, id=f"{rule}-{label(storage)}")


@pytest.mark.parametrize(("rule", "storage"), list(turns()))
def test_same_bits(rng, rule, storage, full):
    leaves = {d: ((4, 27), d) for d in ("bfloat16", "float16", *["float32", "complex64"] * full)}
    backends = [REFERENCE, NATIVE, Backend("torch", True), Backend("jax", True)]
    backends += [Backend("torch", False), Backend("xla", True)] * full
    make = functools.partial(RULES[rule], **EVERY_MOMENT.get(rule, {}), **storage)
    assert_backends_agree(make, *problem(rng, leaves, 100 if full else 6), backends)


@pytest.mark.parametrize("rule", RULES)
def test_the_three_forms_agree(rng, rule):
    params, gradients = problem(rng, {"a": ((40,), "bfloat16"), "b": ((3,), "float32")}, 4)
    options = {"lr": 0.01, **EVERY_MOMENT.get(rule, {}), **SEVEN_BYTES}
    opt = RULES[rule](**options)
    expected = final(opt, params, gradients)

    weights = {k: x.requires_grad_() for k, x in Backend("torch", True).put(params).items()}
    ours = getattr(samebits.torch, TORCH_NAMES[rule])(weights.items(), **options)
    for grads in Backend("torch", True).put(gradients):
        for name, grad in grads.items():
            weights[name].grad = grad
        ours.step()
    assert_same_bits(samebits.torch.to_functional(ours), expected)

    tx = samebits.optax.from_rule(opt._rule, **opt.arguments)
    weights, state = params, tx.init(params)
    for grads in gradients:
        updates, state = tx.update(grads, state, weights)
        weights = optax.apply_updates(weights, updates)
    assert_same_bits(samebits.optax.to_functional(state), expected[1])


AGAINST_TORCH = [
    ("sgd", {}),
    ("sgd", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1, "maximize": True}),
    ("sgd", {"momentum": 0.9, "nesterov": True}),
    ("rmsprop", {}),
    ("rmsprop", {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("adagrad", {"maximize": True}),
    ("adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.3, "weight_decay": 0.1}),
    ("adam", {"amsgrad": True, "weight_decay": 0.1}),
    ("adamw", {}),
]


@pytest.mark.parametrize(("rule", "options"), AGAINST_TORCH, ids=str)
def test_against_torch_in_float64_and_on_from_its_state(rng, rule, options):
    start, gradients = torch.tensor(rng.normal(size=50)), torch.tensor(rng.normal(size=(30, 50)))

    def run(*modules):
        weight, state = start.clone().requires_grad_(), None
        for module, part in zip(modules, gradients.chunk(len(modules)), strict=True):
            opt = getattr(module, TORCH_NAMES[rule])([weight], **options)
            if state:
                opt.load_state_dict(state)
            for weight.grad in part:
                opt.step()
            state = opt.state_dict() if module is torch.optim else samebits.torch.to_stock(opt)
        return (weight - start).detach()

    expected = run(torch.optim)
    torch.testing.assert_close(run(samebits.torch), expected, rtol=1e-9, atol=1e-13)
    torch.testing.assert_close(
        run(torch.optim, samebits.torch, torch.optim), expected, rtol=1e-9, atol=1e-13
    )


AGAINST_OPTAX = [
    ("sgd", {}),
    ("sgd", {"momentum": 0.9, "nesterov": True}),
    ("rmsprop", {}),
    ("rmsprop", {"eps_in_sqrt": False, "initial_scale": 1.0, "momentum": 0.9, "nesterov": True}),
    ("rmsprop", {"centered": True, "momentum": 0.5}),
    ("rmsprop", {"centered": True, "bias_correction": True, "initial_scale": 0.5}),
    ("adagrad", {}),
    ("adagrad", {"initial_accumulator_value": 0.0, "eps": 0.0}),
    ("lion", {}),
    ("lion", {"weight_decay": 0.1, "mask": False}),
]


@pytest.mark.parametrize(("rule", "options"), AGAINST_OPTAX, ids=str)
def test_against_optax_in_float64(rng, rule, options):
    start, gradients = rng.normal(size=50), rng.normal(size=(30, 50)) * (np.arange(50) > 0)
    results = []
    with jax.enable_x64():
        for module in (optax, samebits.optax):
            tx = getattr(module, rule)(lambda step: 0.5 ** (6.0 + step // 8), **options)
            weight, state, update = start, tx.init(jax.numpy.asarray(start)), jax.jit(tx.update)
            for grad in gradients:
                delta, state = update(grad, state, weight)
                weight = weight + np.asarray(delta)
            results.append(weight - start)
    np.testing.assert_allclose(results[1], results[0], rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("rule", ["sgd", "rmsprop", "adagrad", "lion"])
def test_inject_hyperparams(rule):
    make, weight = getattr(samebits.optax, rule), jax.numpy.ones(3)
    options = {"momentum": 0.0} if rule in ("sgd", "rmsprop") else {}
    plain, injected = make(0.1, **options), optax.inject_hyperparams(make)(0.1, **options)
    deltas = [jax.jit(tx.update)(weight, tx.init(weight), weight)[0] for tx in (plain, injected)]
    assert_same_bits(*deltas)


def test_the_tail_of_every_size_moves():
    params = {str(n): as_dtype(np.ones(n), "bfloat16") for n in range(201)}
    after, state = final(sb.sgd(0.5, weights="nearest"), params, [params])
    assert all((x == 0.5).all() for x in after.values())
    assert not state.buffers


@pytest.mark.parametrize("options", [{}, {"momentum": 0.9, "dampening": 0.1}])
def test_nesterov_needs_plain_momentum(options):
    for make in (sb.sgd, functools.partial(samebits.torch.SGD, [torch.zeros(1)])):
        with pytest.raises(ValueError, match="needs a momentum above 0 and a dampening of 0"):
            make(nesterov=True, **options)


def test_centered_rmsprop(rng):
    make = functools.partial(sb.rmsprop, 1e-6, 0.5, centered=True)
    weight, _ = final(make(), np.zeros(64, np.float32), [np.full(64, 0.3, np.float32)] * 100)
    assert ((weight < 0) & (weight > -0.1)).all()
    backends = [REFERENCE, NATIVE, Backend("jax", True)]
    assert_backends_agree(make, *problem(rng, {"w": ((99,), "bfloat16")}, 12), backends)
    with pytest.raises(ValueError, match="Pass moments='float32'"):
        make(overrides={"w": {"moments": "int8"}})


MISTAKES = {
    "if grad > 0": lambda grad: grad if grad > 0 else 0,
    "max(grad, 0)": lambda grad: max(grad, 0),
    "np.tanh(grad)": lambda grad: np.tanh(grad),
    "grad.mean()": lambda grad: grad.mean(),
    "grad % 2": lambda grad: grad % 2,
    "grad[0]": lambda grad: grad[0],
    "torch.sqrt(grad)": lambda grad: torch.sqrt(grad),
    "jax.numpy.sqrt(grad)": lambda grad: jax.numpy.sqrt(grad),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_an_error_in_a_rule_points_at_its_line(mistake):
    @sb.rule
    def mine(weight, grad, moments, step, lr=0.1):
        return -lr * MISTAKES[mistake](grad), {}

    with pytest.raises(TypeError, match=r"test_rules\.py, line \d+") as error:
        mine().init(np.ones(3))
    assert f'"{mistake}": lambda' in str(error.value)


def with_squares(squares):
    @sb.rule(squares=squares)
    def scaled(weight, grad, moments, step, lr=1e-3, keeps_peak=False):
        new = {"v": 0.99 * moments["v"] + 0.01 * grad * grad}
        if keeps_peak:
            new["peak"] = sb.ops.maximum(moments["peak"], new["v"])
        return -lr * grad / (sb.ops.sqrt(new["v"]) + 1e-8), new

    return scaled


def test_squares_must_be_right_where_int8_depends_on_them():
    weight = np.ones(3, np.float32)
    with pytest.raises(ValueError, match=r"squares names 'vv'.*Did you mean 'v'"):
        with_squares("vv")(moments="int8").init(weight)
    with pytest.raises(ValueError, match="takes the root of the moment 'v'"):
        with_squares(())(moments="int8").init(weight)
    assert "v_int8" in with_squares(["v", "peak"])(moments="int8").init(weight).buffers
    assert "v" in with_squares("vv")().init(weight).buffers
