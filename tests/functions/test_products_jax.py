"""Products on JAX: NumPy's bits under every transformation, and native calls on any CPU mesh."""

import functools
import itertools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import samebits as sb
from samebits.targets.xla import devices

from support import Backend, as_dtype, assert_same_bits, some, wild, with_gradients

P, AUTO, EXPLICIT = jax.P, jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit
DTYPES = ["float32", "bfloat16", "float16", "float64"]


def attention(q, k, v, mask, **options):
    return sb.attention(q, k, v, mask=mask, causal=True, scale=0.3, **options)


CASES = {
    "matmul": (sb.matmul, [(4, 2, 6), (6, 4)]),
    "linear": (sb.linear, [(4, 2, 6), (4, 6), (4,)]),
    "conv": (functools.partial(sb.conv, stride=2, padding=1), [(4, 2, 6), (4, 2, 3), (4,)]),
    "embedding": (sb.embedding, [(6, 4), [4, 2]]),
    "attention": (attention, [(4, 4, 2, 2), (4, 2, 4, 2), (4, 2, 4, 2), (4, 2, 4)]),
    "loss": (
        functools.partial(sb.linear_cross_entropy, reduction="none", label_smoothing=0.1),
        [(4, 2, 4), (6, 4), [4, 2]],
    ),
}
"""Each function with its shapes. A list is that of integers below 6."""
BILINEAR = ["matmul", "linear", "conv", "embedding"]
OTHERS = {
    "groups": (functools.partial(sb.conv, groups=2), [(4, 4, 4), (4, 2, 2)]),
    "one head": (sb.attention, [(2, 4, 4, 2), (2, 1, 4, 2), (1, 1, 4, 2)]),
    "vector": (sb.matmul, [(4,), (4,)]),
    "empty": (sb.linear, [(4, 0), (4, 0), (4,)]),
}


def ordinary(rng, shape, dtype):
    return as_dtype(rng.normal(size=shape), dtype)


def awkward(rng, shape, dtype):
    """Subnormals beside factors that make them count, and a few infinities and NaNs."""
    tiny = float(jnp.finfo(jnp.dtype(dtype)).tiny)
    scale = rng.choice([tiny / 8, tiny**0.5, 1, tiny**-0.5], shape, p=[0.5, 0.1, 0.3, 0.1])
    x = as_dtype(rng.normal(size=shape) * scale, dtype)
    return np.where(rng.random(shape) < 0.1, wild(rng, shape, dtype, 0.2), x)


def problem(name, dtype="float32", draw=ordinary, seed=0):
    """A function, its arrays, and a gradient of its result."""
    rng, (f, shapes) = np.random.default_rng(seed), (CASES | OTHERS)[name]
    arrays = [
        rng.integers(6, size=x, dtype=np.int32) if type(x) is list else draw(rng, x, dtype)
        for x in shapes
    ]
    y = f(*arrays)
    return f, arrays, draw(rng, y.shape, y.dtype.name)


def both_ways(f):
    """From the gradient and the arrays to the result and each float's gradient."""

    def run(grad, *arrays):
        y, pullback = jax.vjp(f, *arrays)
        return y, *(x for x in pullback(grad) if x.dtype != jax.dtypes.float0)

    return run


def exported(f):
    return lambda *arrays: jax.export.export(jax.jit(f))(*arrays).call(*arrays)


def stacked(results):
    return tuple(map(np.stack, zip(*results, strict=True)))


def mesh_of(*kinds, shape=(2, 2)):
    devices = jax.devices()[: np.prod(shape)][::-1]
    return jax.sharding.Mesh(np.reshape(devices, shape), ("x", "y"), kinds)


def put(mesh, arrays, specs):
    return [
        jax.device_put(x, jax.NamedSharding(mesh, s)) for x, s in zip(arrays, specs, strict=True)
    ]


def natively(f, *arrays, **options):
    """The results under `jit`, the shapes that its native calls yield, and its collectives."""
    compiled = jax.jit(f, **options).lower(*arrays).compile()
    text = compiled.as_text()
    calls = re.findall(r'= (.*) custom-call\(.*custom_call_target="samebits_', text)
    assert calls
    assert " while(" not in text
    shapes = {x for call in calls for x in re.findall(r"\[([\d,]*)\]", call)}
    collectives = re.findall(r" (all-\w+|all-to-all|reduce-scatter|collective-permute)\(", text)
    return compiled(*arrays), shapes, collectives


@pytest.mark.parametrize(
    "case",
    some(
        itertools.product(CASES, DTYPES),
        [("matmul", "float64"), ("conv", "bfloat16")],
    ),
    ids=str,
)
def test_under_jit(case):
    f, arrays, grad = problem(*case, awkward)
    with jax.enable_x64(case[1] == "float64"):
        actual = natively(both_ways(f), grad, *arrays)[0]
    assert_same_bits(actual, with_gradients(f, arrays, grad))


@pytest.mark.parametrize(
    "case", some(itertools.product(CASES, DTYPES), [("matmul", "bfloat16")]), ids=str
)
def test_as_operations(case):
    run = None
    with jax.enable_x64(case[1] in ("float64", "float16")):
        for seed in range(10):
            f, arrays, grad = problem(*case, awkward if seed else ordinary, seed)
            run = run or jax.jit(jax.export.export(jax.jit(both_ways(f)))(grad, *arrays).call)
            assert_same_bits(run(grad, *arrays), with_gradients(f, arrays, grad), seed)


@pytest.mark.full
@pytest.mark.parametrize("case", list(zip(CASES, itertools.cycle(DTYPES))), ids=str)
def test_one_operation_at_a_time(case):
    f, arrays, grad = problem(*case, awkward)
    actual = with_gradients(f, arrays, grad, Backend("jax", False))
    assert_same_bits(actual, with_gradients(f, arrays, grad))


@pytest.mark.parametrize("name", some(CASES, ["linear"]))
def test_vmap_over_any_operand_gives_each_samples_gradients(name, full):
    (f, arrays, grad), (_, others, _) = problem(name), problem(name, seed=1)
    for i in range(len(arrays)) if full else [0]:
        samples = [arrays, [*arrays[:i], others[i], *arrays[i + 1 :]]]
        given = [*arrays[:i], np.stack([arrays[i], others[i]], -1), *arrays[i + 1 :]]
        each = jax.vmap(both_ways(f), (None, *(-1 if x is given[i] else None for x in given)))
        nested = jax.vmap(each, (0, *[None] * len(arrays)))
        wanted = [stacked(with_gradients(f, x, g) for x in samples) for g in (grad, -grad)]
        assert_same_bits(natively(nested, np.stack([grad, -grad]), *given)[0], stacked(wanted))


@pytest.mark.parametrize("name", some(["matmul", "linear", "conv", "loss"], ["matmul"]))
def test_grad_of_vmap_is_one_chain_over_the_batch(name):
    f, arrays, grad = problem(name)
    axes = [0 if i == 0 or x.dtype == np.int32 else None for i, x in enumerate(arrays)]
    actual = natively(both_ways(jax.vmap(f, axes)), grad, *arrays)[0]
    assert_same_bits(actual, with_gradients(f, arrays, grad))


@pytest.mark.parametrize("name", some(CASES, ["linear"]))
def test_scan_and_checkpoint(name):
    f, arrays, grad = problem(name)

    def looped(grad, *arrays):
        def once(*given):
            step = jax.checkpoint(lambda carry, x: (carry, f(*x)))
            return jax.lax.scan(step, None, [x[None] for x in given])[1][0]

        return both_ways(once)(grad, *arrays)

    assert_same_bits(jax.jit(looped)(grad, *arrays), with_gradients(f, arrays, grad))


@pytest.mark.parametrize("name", some(BILINEAR, ["matmul"]))
def test_forward_mode_transposes_and_hessians(name):
    f, (x, *rest), grad = problem(name)
    rest, change = rest[:1], problem(name, seed=1)[1][0]

    def linear(x):
        return f(x, *rest)

    assert_same_bits(jax.jvp(linear, (x,), (change,))[1], linear(change))
    wanted = with_gradients(f, [x, *rest], grad)[1]
    assert_same_bits(jax.linear_transpose(linear, x)(grad)[0], wanted)
    hessian = jax.jit(jax.hessian(lambda x: (linear(x) ** 2).sum() / 2))(x)
    wanted = with_gradients(f, [x, *rest], linear(change))[1]
    np.testing.assert_allclose(np.tensordot(hessian, change, x.ndim), wanted, atol=1e-4)


@pytest.mark.parametrize("name", some(["attention", "loss"], ["attention"]))
def test_fused_functions_refuse_other_derivatives(name):
    f, (x, *rest), _ = problem(name)

    def total(x):
        return f(x, *rest).sum()

    for way in (jax.jacfwd, jax.hessian, lambda g: jax.jacrev(jax.grad(g))):
        for x_ in (x, *put(mesh_of(AUTO, AUTO), [x], [P("x")])):
            with pytest.raises(TypeError, match="first derivatives in reverse mode only"):
                jax.jit(way(total))(x_)


@pytest.mark.parametrize("name", some(CASES, ["embedding"]))
def test_export_with_a_symbolic_batch(name):
    f, arrays, grad = problem(name)
    batched = {"embedding": [1], "attention": [0, 1, 2], "loss": [0, 2]}.get(name, [0])
    specs = ["b, ..." if i in batched else None for i in range(len(arrays))]
    shapes = jax.export.symbolic_args_specs([grad, *arrays], ["b, ...", *specs])
    actual = jax.export.export(jax.jit(f))(*shapes[1:]).call(*arrays)
    assert_same_bits(actual, f(*arrays))
    with pytest.raises(TypeError, match="cannot take the symbolic length"):
        jax.export.export(jax.jit(both_ways(f)))(*shapes)


@pytest.mark.parametrize("way", some([jax.jit, exported], [jax.jit]))
@pytest.mark.parametrize("name", ["embedding", "loss"])
def test_a_traced_index_out_of_range_gives_a_row_of_nan(name, way):
    f, (*floats, indices), _ = problem(name)
    wanted = f(*floats, indices)
    indices[0], wanted[0] = [6, -1], np.nan
    assert_same_bits(way(f)(*floats, indices), wanted)


SPLITS = {
    "matmul": ([P("x"), P(None, "y")], P("x", None, "y"), "2,2,2"),
    "linear": ([P("x"), P("y"), P("y")], P("x", None, "y"), "2,2,2"),
    "conv": ([P("x"), P("y"), P("y")], P("x", "y"), "2,2,3"),
    "embedding": ([P(None, "y"), P("x")], P("x", None, "y"), "2,2,2"),
    "attention": ([P("x", "y")] * 3 + [P("y")], P("x", "y"), "2,2,2,2"),
    "loss": ([P(("y", "x")), P(), P(("y", "x"))], P(("y", "x")), "2"),
}
"""Data and tensor parallelism: the arrays' specs, the result's, and a device's part of that."""


@pytest.mark.parametrize(
    "case",
    some(
        itertools.product(CASES, [AUTO, EXPLICIT]),
        [("linear", EXPLICIT), ("embedding", AUTO)],
    ),
    ids=str,
)
def test_each_device_computes_its_own_part(case):
    name, kind = case
    (f, arrays, grad), mesh = problem(name, "bfloat16", awkward), mesh_of(kind, kind)
    specs, spec, part = SPLITS[name]
    wanted, given = with_gradients(f, arrays, grad), put(mesh, [grad, *arrays], [spec, *specs])
    y, shapes, collectives = natively(f, *given[1:])
    assert (shapes & {part}, collectives) == ({part}, [])
    assert y.sharding.is_equivalent_to(given[0].sharding, y.ndim)
    with jax.set_mesh(mesh):
        actual, _, collectives = natively(both_ways(f), *given)
    assert not {"all-reduce", "reduce-scatter"} & set(collectives)
    assert_same_bits((y, *actual), (wanted[0], *wanted))


def test_heads_are_split_with_those_that_share_their_keys():
    (f, arrays, _), mesh = problem("attention"), mesh_of(AUTO, AUTO)
    for spec, part in (P(None, "y"), "4,2,2,2"), (P(None, ("x", "y")), "4,4,2,2"):
        y, shapes, _ = natively(f, *put(mesh, arrays, [spec, P(), P(), P()]))
        assert part in shapes
        assert_same_bits(y, f(*arrays))


def test_data_parallelism_gathers_only_for_the_weights():
    (f, arrays, grad), mesh = problem("linear"), mesh_of(AUTO, AUTO, shape=(4, 1))
    given = put(mesh, [grad, *arrays], [P("x"), P("x"), P(), P()])
    _, shapes, collectives = natively(both_ways(f), *given)
    assert (shapes, collectives) == ({"1,2,4", "1,2,6", "4,6", "4"}, ["all-gather"] * 2)
    assert natively(lambda *x: both_ways(f)(*x)[1], *given)[2] == []


@pytest.mark.parametrize("name", some([*CASES, *OTHERS], ["groups"]))
def test_any_sharding_gives_the_same_bits(name, full, rng):
    f, arrays, grad = problem(name, "bfloat16", awkward)
    wanted, mesh = with_gradients(f, arrays, grad), mesh_of(AUTO, AUTO)

    def anyhow(x):
        places = rng.integers(x.ndim + 1, size=2)
        spec = [tuple("xy"[k] for k in range(2) if places[k] == i) for i in range(x.ndim)]
        pairs = zip(spec, x.shape, strict=True)
        return jax.NamedSharding(mesh, P(*(None if n % 2 ** len(s) else s for s, n in pairs)))

    for _ in range(6 if full else 2):
        given = [jax.device_put(x, anyhow(x)) for x in (grad, *arrays)]
        actual = natively(both_ways(f), *given, out_shardings=tuple(map(anyhow, wanted)))[0]
        assert_same_bits(actual, wanted)


@pytest.mark.full
def test_gspmd():
    (f, arrays, grad), (specs, spec, _) = problem("linear"), SPLITS["linear"]
    given = put(mesh_of(AUTO, AUTO), [grad, *arrays], [spec, *specs])
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        actual, shapes, _ = natively(both_ways(f), *given)
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
    assert "2,2,6" in shapes
    assert_same_bits(actual, with_gradients(f, arrays, grad))


def test_a_summed_axis_does_not_decide_an_explicit_sharding():
    x, weight = put(mesh_of(EXPLICIT, EXPLICIT), np.ones((2, 4, 4)), [P("y", "x"), P("x")])
    assert jax.eval_shape(sb.linear, x, weight).sharding.spec == P("y", "x")


@pytest.mark.parametrize("kind", some([AUTO, EXPLICIT], [AUTO]), ids=str)
def test_calls_outside_jit_are_native(kind, monkeypatch):
    f, arrays, grad = problem("linear", "float16")
    wanted, (specs, spec, _) = with_gradients(f, arrays, grad), SPLITS["linear"]
    given = put(mesh_of(kind, kind), [grad, *arrays], [spec, *specs])
    monkeypatch.delattr(jax.lax, "scan")
    with jax.disable_jit():
        assert_same_bits(f(*given[1:]), wanted[0])
    assert_same_bits(both_ways(f)(*given), wanted)
    if kind is AUTO:
        assert_same_bits(jax.jit(lambda: f(*given[1:]))(), wanted[0])


MAPS = {
    "native": ({}, None),
    "unchecked": ({"check_vma": False}, None),
    "one axis of two": ({"axis_names": {"x"}}, None),
    "operations": ({}, exported),
}


@pytest.mark.parametrize(
    "case",
    some(
        itertools.product(CASES, MAPS),
        [*(("linear", x) for x in list(MAPS)[:3]), ("embedding", "operations")],
    ),
    ids=str,
)
def test_shard_map(case):
    name, (options, way) = case[0], MAPS[case[1]]
    (f, arrays, grad), (_, others, _) = problem(name), problem(name, seed=1)
    mesh = mesh_of(AUTO, AUTO)

    def run(grad, *arrays):
        return tuple(x[None] for x in both_ways(f)(grad[0], *(x[0] for x in arrays)))

    mapped = jax.shard_map(run, mesh=mesh, in_specs=P("x"), out_specs=P("x"), **options)
    given = stacked([[grad, *arrays], [grad, *others]])
    given = put(mesh, given, [P("x")] * len(given))
    actual = way(mapped)(*given) if way else natively(mapped, *given)[0]
    assert_same_bits(actual, stacked(with_gradients(f, x, grad) for x in (arrays, others)))


@pytest.mark.parametrize("transform", some([jax.jit, lambda f: f], [jax.jit]), ids=["jit", "eager"])
def test_shard_map_adds_the_gradients_of_a_shared_weight(transform):
    f, (x, weight), grad = problem("matmul")
    specs = {"in_specs": (P("x"), P()), "out_specs": P("x")}
    mapped = transform(jax.shard_map(f, mesh=mesh_of(AUTO, AUTO), **specs))
    halves = [with_gradients(f, [x[s], weight], grad[s])[2] for s in np.s_[:2, 2:]]
    wanted = *with_gradients(f, [x, weight], grad)[:2], halves[0] + halves[1]
    assert_same_bits(both_ways(mapped)(*map(jnp.asarray, [grad, x, weight])), wanted)


def test_formulas_and_steps_are_native_in_shard_map():
    opt, x = sb.adamw(0.1, max_grad_norm=1.0), problem("linear")[1][0]

    def both(rows, w):
        return sb.softmax(rows, temperature=2.0), opt.step(w, w, opt.init(w))[0]

    specs = P("x"), P()
    mapped = jax.shard_map(both, mesh=mesh_of(AUTO, AUTO), in_specs=specs, out_specs=specs)
    actual, shapes, collectives = natively(mapped, x, x)
    assert (shapes >= {"2,2,6", "4,2,6"}, collectives) == (True, [])
    assert_same_bits(actual, both(x, x))


def test_an_accelerator_gets_one_warning():
    def lower(f, *arrays):
        return jax.jit(f).trace(*arrays).lower(lowering_platforms=("cuda",))

    devices.warn_of_emulation.cache_clear()
    x = np.ones((2, 2), np.float32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lower(sb.embedding, x, np.int32([0]))
        lower(functools.partial(sb.matmul, compiled=False), x, x)
        jax.export.export(jax.jit(sb.matmul), platforms=["cuda"])(x, x)
        assert not caught
        lower(lambda x: sb.linear(sb.matmul(x, x), x), x)
    assert ["hundreds of times slower" in str(x.message) for x in caught] == [True]
