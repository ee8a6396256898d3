"""Every rule: the same bits under every storage and in every form, and the maths of its peer."""

import copy
import functools
import pickle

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
    problem_for,
    some,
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
    assert_backends_agree(make, *problem_for(rng, rule, leaves, 100 if full else 6), backends)


@pytest.mark.parametrize("rule", RULES)
def test_the_three_forms_agree(rng, rule):
    leaves = {"a": ((5, 8), "bfloat16"), "b": ((3,), "float32")}
    params, gradients = problem_for(rng, rule, leaves, 4)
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
    ("adafactor", {}),
    ("adafactor", {"lr": 0.3, "beta2_decay": -0.5, "d": 1.2, "weight_decay": 0.1}),
    ("adafactor", {"eps": (0.9, 2.0), "maximize": True}),
    ("muon", {}),
    ("muon", {"nesterov": False, "momentum": 0.4, "adjust_lr_fn": "match_rms_adamw"}),
    ("muon", {"ns_steps": 2, "ns_coefficients": (1.5, -0.5, 0.1), "eps": 9.0, "weight_decay": 0}),
]
SHAPES = {"adafactor": [(5, 9), (2, 7, 3), (8,), (), (1, 4)], "muon": [(5, 9), (9, 4), (1, 4)]}


@pytest.fixture
def unrounded(monkeypatch):
    """Muon's iteration stays in float64, in torch and here. A copy of the rule fools no cache."""
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    monkeypatch.setattr(sb.ops, "round_to", lambda x, dtype: x)
    monkeypatch.setattr(samebits.torch.Muon, "rule", copy.copy(samebits.torch.Muon.rule))


@pytest.mark.usefixtures("unrounded")
@pytest.mark.parametrize(
    ("rule", "options", "shape"),
    [(*case, shape) for case in AGAINST_TORCH for shape in SHAPES.get(case[0], [(50,)])],
    ids=str,
)
def test_against_torch_in_float64_and_on_from_its_state(rng, rule, options, shape):
    start, gradients = (torch.tensor(rng.normal(size=x)) for x in (shape, (30, *shape)))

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


@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_muon_rounds_where_torch_does(rng, shape):
    """Sums in another order move a few roundings. Without any, hardly an element would agree."""
    grad, changes = torch.tensor(rng.normal(size=shape)).float(), []
    for module in (torch.optim, samebits.torch):
        weight = torch.zeros(shape, requires_grad=True)
        weight.grad = grad
        module.Muon([weight], 1.0, ns_steps=2).step()
        changes.append(weight.detach())
    assert torch.isclose(*changes, rtol=1e-6, atol=0).float().mean() > 0.9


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


AXES = optax.contrib.MuonDimensionNumbers
AGAINST_OPTAX_ON_TREES = [
    ("lamb", {"weight_decay": 0.1, "eps_root": 1e-3, "mask": lambda tree: ONLY_WIDE}),
    ("adafactor", {"min_dim_size_to_factor": 4, "momentum": 0.5, "weight_decay_rate": 0.01}),
    ("muon", {"weight_decay": 0.1, "adam_weight_decay": 0.2, "adam_learning_rate": 0.01}),
    ("lamb", {}),
    ("adafactor", {}),
    ("adafactor", {"clipping_threshold": None, "multiply_by_parameter_scale": False}),
    ("adafactor", {"min_dim_size_to_factor": 2, "decay_offset": -3, "decay_rate": 0.6}),
    ("muon", {"nesterov": False, "adaptive": True, "consistent_rms": 0.2}),
    ("muon", {"preconditioning": "schatten", "ns_coeffs": "dion"}),
    ("muon", {"preconditioning": "aol", "weight_decay": 0.1, "weight_decay_mask": lambda _: False}),
    (
        "muon",
        {
            "muon_weight_dimension_numbers": {
                "wide": AXES(1, 0),
                "cube": AXES((0, 2), 1),
                "zero": None,
            }
        },
    ),
]
ONLY_WIDE = {"wide": True, "cube": False, "zero": False}


@pytest.mark.parametrize(
    "case", some(AGAINST_OPTAX_ON_TREES, AGAINST_OPTAX_ON_TREES[:3]), ids=lambda x: x[0]
)
def test_whole_rules_against_optax_in_float64(rng, case):
    (rule, options), results = case, []
    shapes = {"wide": (4, 7), "cube": (5, 2, 6), "zero": (3,)}
    start, *gradients = ({k: rng.normal(size=x) for k, x in shapes.items()} for _ in range(9))
    start["zero"] *= 0
    with jax.enable_x64():
        for module in (optax.contrib if rule == "muon" else optax, samebits.optax):
            tx = getattr(module, rule)(lambda step: 0.5 ** (4.0 + step // 4), **options)
            weights, update = jax.tree.map(jax.numpy.asarray, start), jax.jit(tx.update)
            state = tx.init(weights)
            for grads in gradients:
                deltas, state = update(grads, state, weights)
                weights = optax.apply_updates(weights, deltas)
            results.append({k: np.asarray(x) - start[k] for k, x in weights.items()})
    for name in shapes:
        np.testing.assert_allclose(results[1][name], results[0][name], rtol=1e-5, atol=1e-7)


STATIC = {"muon": ["ns_steps"], "adafactor": ["min_dim_size_to_factor"]}


@pytest.mark.parametrize("rule", [x for x in RULES if x not in ("adam", "adamw")])
def test_inject_hyperparams(rule):
    make, weight = getattr(samebits.optax, rule), jax.numpy.ones((2, 3))
    options = {"momentum": 0.0} if rule in ("sgd", "rmsprop") else {}
    inject = functools.partial(optax.inject_hyperparams, make)
    if rule in STATIC:
        with pytest.raises(TypeError, match=f"{STATIC[rule][0]} shapes .* name it in static_args"):
            jax.jit(inject()(0.1).init)(weight)
    plain = pickle.loads(pickle.dumps(make(0.1, **options)))
    injected = inject(STATIC.get(rule, ()))(0.1, **options)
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
    "grad.std()": lambda grad: grad.std(),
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


def test_a_moment_may_be_named_as_a_slot_of_the_transfer():
    @sb.rule
    def tally(weight, grad, moments, step, lr=0.1):
        return weight - lr * grad, {"mismatch": moments["mismatch"] + grad}

    master = np.float32([1.001, 2.002])
    params = as_dtype(master, "bfloat16")
    assert_same_bits(tally().master_params(params, tally().init(params, master=master)), master)
