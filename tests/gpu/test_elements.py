"""Elementwise kernels give the bits of NumPy eager."""

import functools
import operator

import numpy as np
import pytest
import torch

import samebits as sb
import samebits.torch
from samebits import ops
from samebits.arrays import dtypes
from samebits.graph.rounding import cast
from samebits.graph.value import convert
from samebits.optim.flat import FlatState
from samebits.targets.triton import plan
from samebits.targets.triton.elementwise import MAX_CHUNK, TILE

from support import (
    EACH_STORAGE,
    EVERY_MOMENT,
    REFERENCE,
    RULES,
    SEVEN_BYTES,
    STOCHASTIC,
    STORAGES,
    any_bits,
    as_dtype,
    assert_backends_agree,
    assert_same_bits,
    edges,
    evaluate,
    final,
    label,
    problem,
    problem_for,
    wild,
)

HALVES = {"w": ((TILE + 45,), "bfloat16"), "b": ((3, 11), "bfloat16"), "h": ((40,), "float16")}
OTHERS = {
    "single": ((5, 7), "float32"),
    "scalar": ((), "float32"),
    "empty": ((0, 3), "float32"),
    "double": ((33,), "float64"),
    "complex": ((3, 6), "complex64"),
}


def check(gpu, function, *arrays):
    expected = evaluate(function, *arrays, backend=REFERENCE)
    assert_same_bits(evaluate(function, *arrays, backend=gpu), expected)
    return expected


def check_training(gpu, rng, rule, leaves, steps=2, **options):
    make = functools.partial(RULES[rule], **EVERY_MOMENT.get(rule, {}) | options)
    assert_backends_agree(make, *problem_for(rng, rule, leaves, steps), [REFERENCE, gpu])


def nudged(rng, x):
    return (x.view(f"i{x.itemsize}") + rng.integers(-1, 2, x.shape, f"i{x.itemsize}")).view(x.dtype)


@pytest.mark.parametrize("dtype", dtypes.WIDE)
@pytest.mark.parametrize("op", [operator.add, operator.sub, operator.mul, operator.truediv])
def test_operations_follow_the_subnormal_rule(gpu, rng, op, dtype):
    tiny, count = np.finfo(dtype).tiny, 3000
    b = as_dtype(rng.uniform(0.01, 0.99, count), dtype)
    b[::2] = 2.0 ** -rng.integers(1, 20, count // 2)  # These give exact ties below the edge.
    if op in (operator.add, operator.sub):
        aimed = as_dtype(tiny * rng.uniform(-3, 3, (2, count)), dtype)
    else:
        aimed = nudged(rng, tiny / b), b if op is operator.mul else 1 / b
    grid = np.meshgrid(edges(dtype), edges(dtype))
    a, b = (
        np.concatenate([any_bits(rng, count, dtype), pairs.ravel(), x])
        for pairs, x in zip(grid, aimed, strict=True)
    )
    results = abs(check(gpu, op, a, b)[-count:])
    assert (results == 0).any()
    assert ((results >= tiny) & (results < 2 * tiny)).any()


def test_a_product_with_a_scalar_follows_it_too(gpu, rng):
    x = nudged(rng, np.full(300, 2.0**-126 / 0.3, np.float32))
    for factor in (0.3, 3e38, 0.0, np.inf):
        check(gpu, operator.mul, np.concatenate([x, edges("float32")]), np.float32(factor))


@pytest.mark.parametrize("dtype", dtypes.WIDE)
@pytest.mark.parametrize("function", [ops.sqrt, ops.exp, ops.log, ops.cos, operator.neg, ops.sign])
def test_functions(gpu, rng, function, dtype):
    ordinary = as_dtype(rng.normal(size=200) * 30, dtype)
    check(gpu, function, np.concatenate([any_bits(rng, 250, dtype), ordinary, edges(dtype)]))


def test_narrowing_at_the_smallest_normal(gpu, rng):
    near = 2.0**-126 * (1 + rng.uniform(-3, 3, 200) * 2.0**-24)
    check(gpu, lambda x: convert(x, "float32"), np.concatenate([near, -near, edges("float64")]))


@pytest.mark.parametrize("source", dtypes.FLOATS)
@pytest.mark.parametrize("dtype", [*dtypes.HALVES, "float32"])
def test_casts(gpu, rng, source, dtype):
    ties = any_bits(rng, 600, "int32") & ~0xFFF
    x = np.concatenate([any_bits(rng, 900, source), as_dtype(ties.view(np.float32), source)])
    check(gpu, lambda x: cast(x, dtype), x)


@pytest.mark.parametrize("storage", EACH_STORAGE, ids=label)
def test_every_storage(gpu, rng, storage):
    names = "wbh" if storage["moments"] == "int8" else "bh"
    check_training(gpu, rng, "adamw", {name: HALVES[name] for name in names}, **storage)


@pytest.mark.parametrize("rule", RULES)
def test_every_rule(gpu, rng, rule):
    names = OTHERS if rule in ("adamw", "sgd") else ["single"]
    check_training(gpu, rng, rule, {name: OTHERS[name] for name in names})


@pytest.mark.full
@pytest.mark.parametrize("storage", STORAGES, ids=label)
@pytest.mark.parametrize("rule", RULES)
def test_every_rule_in_every_storage(gpu, rng, rule, storage):
    check_training(gpu, rng, rule, HALVES | OTHERS, steps=3, **storage)


@pytest.mark.parametrize(
    "options",
    [
        {"max_grad_norm": 1.0, "lr": sb.schedules.cosine(1e-2, 5, 0.0, warmup_steps=1)},
        {"accumulate": 3, "max_grad_norm": 0.1, "loss_scale": 8.0, **STOCHASTIC},
        {"loss_scale": sb.LossScale(growth_interval=2), **SEVEN_BYTES},
    ],
    ids=["clipped", "accumulated", "scaled"],
)
def test_clipping_scaling_skipping_and_accumulating(gpu, rng, options):
    shapes = {"a": (70,), "none": (0,), "b": (2, 3)}
    params, *gradients = (
        {name: wild(rng, shape, "bfloat16") for name, shape in shapes.items()} for _ in range(7)
    )
    for step in (3, 4) if "loss_scale" in options else ():  # In place, and not.
        gradients[step]["b"][1, 1] = np.inf
    gradients[2]["a"] = None
    make = functools.partial(sb.adamw, **options)
    assert_backends_agree(make, params, gradients, [REFERENCE, gpu])


def test_a_skipped_step_gives_a_new_array_zeros(gpu):

    deltas = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FlatState, "step", lambda b, g, x, in_place: deltas.extend(b.deltas(g, x)))
        opt, params = sb.sgd(skip_nonfinite=True), gpu.put({"w": np.ones(600, np.float32)})
        opt.step(params, {"w": params["w"] * np.inf}, opt.init(params))
    assert_same_bits(deltas, [np.zeros(600, np.float32)])


def test_the_norm_carries_into_its_high_word(gpu, monkeypatch):
    monkeypatch.setattr(plan, "_PROGRAMS", 1)  # Every chunk is as long as it can be.
    largest = np.nextafter(np.float32(2), np.float32(0))
    grads = [np.full(size, largest) for size in (MAX_CHUNK + 700, 255, 255, 255)]
    params = [np.zeros_like(grad) for grad in grads]
    assert MAX_CHUNK * 2**24 > 2**32 > 255 * 2**24
    make = functools.partial(sb.sgd, max_grad_norm=1.0)
    assert_backends_agree(make, params, [grads], [REFERENCE, gpu])


def test_more_leaves_than_the_scalar_stage_has_threads(gpu, rng):
    leaves = {str(i): ((int(i % 97 == 62),), "bfloat16") for i in range(260)}
    check_training(gpu, rng, "adamw", leaves, **STOCHASTIC)


@pytest.mark.parametrize("offsets", [(8, 8), (8, 9), (4, 8)])
def test_views_at_any_alignment_write_only_their_own_elements(gpu, rng, offsets):
    size = TILE + 3
    params, (grads,) = problem(rng, {"w": ((size,), "bfloat16")}, 1)
    buffers = torch.full((2, 2 * TILE), 7.0, dtype=torch.bfloat16, device=gpu.device)
    w, g = (x[i : i + size] for x, i in zip(buffers, offsets, strict=True))
    w.copy_(gpu.put(params["w"]))
    g.copy_(gpu.put(grads["w"]))
    opt = sb.adamw(**SEVEN_BYTES)
    expected = final(sb.adamw(**SEVEN_BYTES, compiled=False), params, [grads], REFERENCE)
    assert_same_bits(opt.step({"w": w}, {"w": g}, opt.init({"w": w}), donate=True), expected)
    w.fill_(7)
    assert (buffers[0] == 7).all()


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize(
    ("dtype", "view"),
    [
        ("float32", lambda x: x.T.contiguous().T),
        ("bfloat16", lambda x: x.T.contiguous().T),
        ("bfloat16", lambda x: x.repeat_interleave(2, 1)[:, ::2]),
        ("complex64", lambda x: x.conj().resolve_conj().conj()),
    ],
    ids=["transposed", "transposed-with-noise", "sliced", "conjugated"],
)
def test_layouts(gpu, rng, dtype, view, donate):
    params, (grads,) = problem(rng, {"w": ((5, 9), dtype)}, 1)
    options = STOCHASTIC if dtype == "bfloat16" else {}
    expected = final(sb.lion(**options, compiled=False), params, [grads], REFERENCE)
    opt = sb.lion(**options)
    params, grads = ({"w": view(gpu.put(x["w"]))} for x in (params, grads))
    assert_same_bits(opt.step(params, grads, opt.init(params), donate=donate), expected)


def test_master_weights_and_conversion(gpu, rng):
    master = {name: wild(rng, (40,), "float32") for name in "ab"}
    params = {name: as_dtype(x, "bfloat16") for name, x in master.items()}

    def results(backend):
        opt, small = (sb.adamw(**x, compiled=backend.compiled) for x in ({}, SEVEN_BYTES))
        weights = backend.put(params)
        state = opt.init(weights, master=backend.put(master))
        return opt.master_params(weights, state), small.convert(weights, state)

    assert_same_bits(results(gpu), results(REFERENCE))


def test_the_torch_optimizer(gpu, rng):
    params, gradients = problem(rng, {"w": ((50,), "bfloat16")}, 2)
    w = torch.nn.Parameter(gpu.put(params["w"]))
    opt = samebits.torch.AdamW([("w", w)], **STOCHASTIC)
    for grads in gradients:
        w.grad = gpu.put(grads["w"])
        opt.step()
    expected, _ = final(sb.adamw(**STOCHASTIC, compiled=False), params, gradients, REFERENCE)
    assert_same_bits({"w": w}, expected)


@pytest.mark.parametrize(
    "schedule",
    [
        sb.schedules.cosine(1e-3, 100, 1e-5, warmup_steps=10),
        sb.schedules.linear(1e-3, 100, 1e-5),
        sb.schedules.exponential(1e-3, 100, 1e-5, decay_steps=7),
        sb.schedules.join([sb.schedules.constant(0.1, 5), sb.schedules.cosine(0.1, 50, 0.0)], [20]),
    ],
    ids=["cosine", "linear", "exponential", "joined"],
)
def test_schedules(gpu, schedule):
    steps = np.arange(120, dtype=np.int32)
    assert_same_bits(schedule(gpu.put(steps)), schedule(steps, compiled=False))


def test_loose_numerics_stay_close(gpu, rng):
    params, grads = ({"w": rng.normal(size=99).astype(np.float32)} for _ in range(2))
    loose = sb.Numerics(division_rounding=False, pow_precision=False, emulate_precision_casts=False)
    actual, _ = final(sb.adam(0.1, weight_decay=0.5, numerics=loose), params, [grads] * 2, gpu)
    expected, _ = final(sb.adam(0.1, weight_decay=0.5), params, [grads] * 2, REFERENCE)
    np.testing.assert_allclose(actual["w"].cpu(), expected["w"], rtol=0, atol=1e-4)
