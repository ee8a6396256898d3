"""Under autodiff and compilers, values and gradients have the bits that NumPy gets."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import samebits as sb

from support import Backend, as_dtype, assert_same_bits, sharding, some

TORCH, JAX = Backend("torch", True), Backend("jax", True)
MASK, LABELS = np.arange(40) % 7 != 0, np.int32([3, -100, 39, 0])
CASES = {
    "softmax": {"temperature": 0.7, "mask": MASK, "dtype": "float32"},
    "log_softmax": {"axis": 0},
    "softmin": {"length": np.int32([40, 0, 7, 33])},
    "logsumexp": {"mask": MASK, "temperature": 2},
    "cross_entropy": {"labels": LABELS, "label_smoothing": 0.1, "z_loss": 0.01, "denominator": 9},
}
USUAL = some(CASES, ["softmin", "cross_entropy"])


def case(name, rng, put, dtype="bfloat16"):
    """A function of one array, that array, an incoming gradient, and what NumPy gives."""
    options = {k: v for k, v in CASES[name].items() if k != "dtype" or dtype == "bfloat16"}
    x = as_dtype(3 * rng.normal(size=(4, 40)), dtype)
    y = getattr(sb, name)(x, **options)
    if name == "cross_entropy":
        grad, gradient = np.ones_like(y), sb.cross_entropy_and_grad(x, **options)[1]
    else:
        grad = as_dtype(rng.normal(size=y.shape), y.dtype.name)
        kept = {
            k: v for k, v in options.items() if k in ("axis", "temperature") or name == "logsumexp"
        }
        saved = x if name == "logsumexp" else y
        gradient = getattr(sb, f"{name}_backward")(saved, grad, dtype=x.dtype, **kept)
    options = {k: put(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    return functools.partial(getattr(sb, name), **options), put(x), put(grad), (y, gradient)


@pytest.mark.parametrize("compiled", [False, True], ids=["autograd", "torch.compile"])
@pytest.mark.parametrize("name", USUAL)
def test_torch(rng, name, compiled):
    function, x, grad, expected = case(name, rng, TORCH.put)
    if compiled:
        function = torch.compile(lambda x, function=function: function(x), fullgraph=True)
    y = function(x.requires_grad_())
    y.backward(grad)
    assert_same_bits((y, x.grad), expected)


@pytest.mark.parametrize("name", CASES)
def test_torch_func(rng, name):
    function, x, grad, expected = case(name, rng, TORCH.put)

    def both(x):
        y, pull_back = torch.func.vjp(function, x)
        return y, pull_back(grad)[0]

    assert_same_bits([r[1] for r in torch.vmap(both)(torch.stack([x + 1, x]))], list(expected))


def test_torch_compile_with_changing_shapes_and_temperatures():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    function = lambda x, t: sb.cross_entropy(sb.softmax(x, temperature=t), x.argmax(-1))  # noqa: E731
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    counts = set()
    for n in range(3, 8):
        x = torch.randn(n, n + 5, requires_grad=True)
        assert_same_bits(*[torch.autograd.grad(f(x, n / 10), x) for f in (compiled, function)])
        counts.add(counter.frame_count)
    assert len(counts) == 1


@pytest.mark.parametrize("how", ["eager", "jit", "vmap", "sharded"])
@pytest.mark.parametrize("name", USUAL)
def test_jax(rng, name, how):
    function, x, grad, expected = case(name, rng, JAX.put)

    def both(x):
        y, pull_back = jax.vjp(function, x)
        return y, pull_back(grad)[0]

    if how == "vmap":
        actual = tuple(r[1] for r in jax.jit(jax.vmap(both))(jnp.stack([x + 1, x])))
    else:
        x = jax.device_put(x, sharding("x", devices=2)) if how == "sharded" else x
        actual = both(x) if how == "eager" else jax.jit(both)(x)
    assert_same_bits(actual, expected)


def test_sharded_rows_are_not_gathered():
    x = jax.device_put(jnp.ones((8, 100)), sharding("x"))
    compiled = jax.jit(sb.softmax).lower(x).compile()
    assert "all-" not in compiled.as_text()
    assert compiled(x).sharding.is_equivalent_to(x.sharding, 2)


@pytest.mark.parametrize("name", some(CASES, ["log_softmax", "logsumexp"]))
def test_second_derivatives_in_torch_and_jax(rng, name):
    function, x, grad, _ = case(name, np.random.default_rng(0), TORCH.put, "float64")
    x[0, 1] = x[0, 2] = x.max()  # At a tie the maximum has no derivative, but the function does.
    x = x[:, :40].requires_grad_()
    assert torch.autograd.gradgradcheck(function, x, fast_mode=True)
    expected = torch.autograd.functional.vhp(lambda x: (function(x) * grad).sum(), x, x.detach())[1]
    with jax.enable_x64():
        function, _, grad, _ = case(name, np.random.default_rng(0), JAX.put, "float64")
        first, point = jax.grad(lambda x: (function(x) * grad).sum()), jnp.array(x.detach().numpy())
        forward = jax.jit(lambda x: jax.jvp(first, [x], [point])[1])(point)
        reverse = jax.jit(jax.grad(lambda x: (first(x) * point).sum()))(point)
    for actual in (forward, reverse):
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)


def test_the_gradient_of_each_rows_loss(rng):
    x, weights = (
        torch.randn(4, 40, dtype=torch.float64, requires_grad=True),
        torch.randn(4).double(),
    )
    ours, theirs = (
        torch.autograd.grad(f(x, torch.tensor(LABELS).long(), reduction="none"), x, weights)[0]
        for f in (sb.cross_entropy, torch.nn.functional.cross_entropy)
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-12)


def test_softmax_keeps_only_its_output():
    x, saved = torch.ones(3, 5, dtype=torch.bfloat16, requires_grad=True), []
    options = {"dtype": "float32", "mask": [True] * 5}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = sb.softmax(x, **options)
    assert [t.data_ptr() for t in saved] == [y.data_ptr()]
    y, pull_back = jax.vjp(lambda x: sb.softmax(x, **options), jnp.ones((3, 5), jnp.bfloat16))
    assert [(r.dtype, r.shape) for r in jax.tree.leaves(pull_back)] == [(y.dtype, y.shape)]


def test_cross_entropy_allocates_the_gradient_and_nothing_else():
    x = torch.zeros(64, 5000, dtype=torch.bfloat16, requires_grad=True)
    labels = torch.zeros(64, dtype=torch.int64)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        sb.cross_entropy(x, labels).backward()
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert x.nbytes <= allocated < 1.01 * x.nbytes
    gradient = jax.jit(jax.grad(lambda x: sb.cross_entropy(x, labels.numpy())))
    memory = gradient.lower(jnp.zeros(x.shape, jnp.bfloat16)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.01 * x.nbytes


def test_a_learned_temperature_is_refused_rather_than_frozen():
    with pytest.raises(TypeError, match="get no gradient"):
        sb.softmax(torch.ones(3), temperature=torch.ones((), requires_grad=True))
    with pytest.raises(TypeError, match="get no gradient"):
        jax.grad(lambda t: sb.softmax(jnp.ones(3), temperature=t)[0])(1.0)
