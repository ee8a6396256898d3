"""Variables, scopes and layers, in every library, eager and compiled."""

import concurrent.futures
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import samebits as sb
import samebits.optax
from samebits.arrays import dtypes

from support import LIBRARIES, Backend, assert_same_bits, final, problem

MIXED, FULL, INTEGER = map(sb.Policy.parse, ["mixed_float16", "float32", "int32"])
WAYS = {
    "numpy": ("numpy", lambda f: f),
    "torch": ("torch", lambda f: f),
    "jax": ("jax", lambda f: f),
    "torch.compile": ("torch", lambda f: torch.compile(f, fullgraph=True, backend="aot_eager")),
    "jax.jit": ("jax", jax.jit),
}


@pytest.fixture(params=WAYS)
def way(request):
    """Makes arrays from numbers, and compiles."""
    torch.compiler.reset()
    library, wrap = WAYS[request.param]
    return lambda x, dtype="float32": LIBRARIES[library].from_numpy(np.array(x, dtype)), wrap


def names(*arrays):
    return [dtypes.name_of(x.dtype) for x in arrays]


def test_an_integer_layer_inside_a_mixed_one_never_autocasts(way):
    array, wrap = way
    a, b, c = (sb.Variable(array([1])) for _ in range(3))
    inner = FULL.wrap(lambda x: (x + c.value, c.value))
    middle = INTEGER.wrap(lambda x: (x + b.value, b.value, x))
    seen = []

    def outer(x):
        y, in_middle, middle_input = middle(x + a.value)
        y, in_inner = inner(y)
        widths = [v.dtype.itemsize for v in (a.value, in_middle, in_inner, middle_input)]
        return y, widths

    y, seen = wrap(MIXED.wrap(outer))(array([0]))
    assert (y.tolist(), names(y), list(map(int, seen))) == ([3], ["float16"], [2, 4, 4, 2])


@pytest.mark.parametrize(
    ("outer", "policy", "autocast", "reads", "gets"),
    [
        ("bfloat16", MIXED, False, "float32", "float32"),
        ("bfloat16", INTEGER, True, "float32", "float32"),
        ("bfloat16", MIXED, True, "float16", "float16"),
        ("bfloat16", FULL, True, "float32", "float32"),
        (None, sb.Policy("float16"), True, "float16", "float16"),
        ("absent", MIXED, True, "float16", "float16"),
        ("absent", sb.Policy("float16"), True, "float32", "float16"),
        ("absent", MIXED, False, "float32", "float32"),
        ("absent", INTEGER, True, "float32", "float32"),
    ],
)
def test_the_scope_that_a_layer_opens(way, outer, policy, autocast, reads, gets):
    array, wrap = way
    w = sb.Variable(array([1]))
    probe = lambda x, n: (w.value.dtype.itemsize, x["x"].dtype.itemsize, x["x"], n)  # noqa: E731
    layer = wrap(policy.wrap(probe, autocast=autocast))
    layer = layer if outer == "absent" else sb.autocast(outer)(layer)
    *widths, x, n = layer({"x": array([1.5])}, n=array([7], "int32"))
    assert list(map(int, widths)) == [dtypes.itemsize(reads), dtypes.itemsize(gets)]
    assert (x.tolist(), names(n)) == ([1.5], ["int32"])


def test_no_trace_is_reused_in_another_scope(way):
    array, wrap = way
    w = sb.Variable(array([1]))
    read = wrap(lambda x: w.value * x)
    for dtype in ["absent", "float16", "bfloat16", None, "float16", "absent"]:
        result = (read if dtype == "absent" else sb.autocast(dtype)(read))(array([1], "int8"))
        assert names(result) == [dtype if dtype in dtypes.HALVES else "float32"]


def test_assignments_act_on_the_wide_value(way):
    array, wrap = way

    def update(w, delta):
        with sb.autocast("float16"):
            before = w.value
            w.assign_add(0)
            w.assign_add(delta)
            kept = w.array
            w.assign(2.0001)
            return before, kept, w.value, w.array

    results = wrap(update)(sb.Variable(array([1.0001])), array([0.5], "float16"))
    expected = [np.float16([1]), np.float32([1.0001]) + 0.5, np.float16([2]), np.float32([2.0001])]
    assert_same_bits(list(results), expected)


def test_what_reads_as_it_is_stored():
    variables = [
        sb.Variable(np.ones(2)),
        sb.Variable(np.ones(2, np.float16), autocast=False),
        sb.Variable(np.arange(2)),
    ]
    with sb.autocast(torch.float32):
        assert names(*variables) == ["float32", "float16", "int64"]
        with sb.autocast(None):
            assert names(*variables) == names(*[v.value for v in variables])
            assert names(*variables) == ["float64", "float16", "int64"]
    variables[2].assign_add([1, 2])
    assert variables[2].value.tolist() == [1, 3]


def test_scopes_end_on_exceptions_and_belong_to_a_thread():
    w, scope = sb.Variable(np.ones(1)), sb.autocast("float16")
    with scope, concurrent.futures.ThreadPoolExecutor() as pool:
        with pytest.raises(KeyError), sb.autocast("float32"), scope:
            raise KeyError
        assert w.dtype == np.float16
        assert pool.submit(lambda: w.dtype).result() == np.float64
    assert w.dtype == np.float64


def test_bad_input():
    w, n = sb.Variable(np.ones(2, np.float32)), sb.Variable(np.arange(2))
    for call, error, message in [
        (lambda: sb.autocast("int32"), ValueError, "pass None"),
        (lambda: sb.autocast(np.complex64), ValueError, "autocast takes one of"),
        (lambda: sb.Variable([1.0]), TypeError, "not an array"),
        (lambda: w.assign(np.ones(3)), ValueError, r"has shape \(3,\)"),
        (lambda: w.assign_add(torch.ones(2)), TypeError, "another library"),
        (lambda: w.assign("1"), TypeError, "cannot take"),
        (lambda: n.assign(1.5), TypeError, "cannot take 1.5"),
        (lambda: n.assign_add(np.ones(2)), TypeError, "Convert it to int64"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert w.value.tolist() == [1, 1]


def test_gradients_reach_the_storage():
    loss = MIXED.wrap(lambda params, x: (params["w"].value * x).sum())
    grads = jax.jit(jax.grad(loss))({"w": sb.Variable(jnp.ones(2))}, jnp.array([2.0, 3.0]))
    assert_same_bits(grads["w"].array, np.float32([2, 3]))
    x, w = torch.tensor([2.0, 3.0]), sb.Variable(torch.ones(2, requires_grad=True))
    assert_same_bits(torch.func.grad(loss)({"w": w}, x), grads)
    loss({"w": w}, x).backward()
    assert_same_bits(w.array.grad, np.float32([2, 3]))
    leaf = w.array
    w.assign_add(1)
    assert (w.array is leaf, leaf.tolist()) == (True, [2, 2])


@pytest.mark.parametrize("boxed_grads", [False, True])
def test_optimizers_step_variables_as_they_do_arrays(rng, way, request, boxed_grads):
    backend = Backend(WAYS[request.node.callspec.params["way"]][0], True)
    params, (grads,) = problem(rng, {"w": ((9,), "bfloat16"), "bias": ((3,), "float32")}, 1)
    opt = sb.adamw(moments="bfloat16", overrides={"bias": {"lr": 0.5}})
    box = lambda tree: {name: sb.Variable(x) for name, x in backend.put(tree).items()}  # noqa: E731
    variables, step = box(params), way[1](opt.step)
    with sb.autocast("float16"):
        new = step(
            variables, box(grads) if boxed_grads else backend.put(grads), opt.init(variables)
        )
    assert isinstance(new[0]["w"], sb.Variable)
    assert_same_bits(new, final(opt, params, [grads]))


def test_optax_steps_variables():
    params, opt = {"w": sb.Variable(jnp.ones(2, jnp.bfloat16))}, samebits.optax.adam(0.5)
    updates, _ = opt.update(params, opt.init(params), params)
    assert optax.apply_updates(params, updates)["w"].value.tolist() == [0.5, 0.5]


def test_importing_jax_inside_a_scope_is_an_error():
    code = """
import samebits as sb
with sb.autocast("float16"):
    import jax
    sb.Variable(jax.numpy.ones(1)).value
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "JAX was imported inside an autocast scope" in result.stderr
