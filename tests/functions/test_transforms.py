"""Every transformation of torch and JAX gives the bits of `sb.vjp`, or the right derivative."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian
from torch.nn import functional

import samebits as sb

from support import Backend, assert_same_bits, sharding, some

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # Forward mode uses it.
TORCH, JAX = Backend("torch", True), Backend("jax", True)
RNG = np.random.default_rng(0)
X, GRAD = RNG.normal(size=(2, 4, 3, 10)).astype(np.float32)
W, LABELS = RNG.normal(size=10).astype(np.float32), np.int32([[1, 9, -100]] * 4)


def expected(f, *arrays, grad=GRAD, **options):
    y, pullback = sb.vjp(f, *arrays, **options)
    return y, *pullback(grad)


def both_ways(vjp, f):
    def run(grad, *arrays):
        y, pullback = vjp(f, *arrays)
        return y, *pullback(grad)

    return run


def stacked(results):
    return tuple(map(np.stack, zip(*results, strict=True)))


HOSTS = {"torch": (TORCH.put, torch.func), "jax": (JAX.put, jax)}


@pytest.mark.parametrize("host", HOSTS)
def test_vmap_gives_each_samples_gradients_and_under_grad_their_sum(host):
    put, library = HOSTS[host]
    each = library.vmap(both_ways(library.vjp, sb.rms_norm), (0, 1, None))
    actual = each(*put([GRAD, X.swapaxes(0, 1), W]))
    samples = [expected(sb.rms_norm, x, W, grad=grad) for x, grad in zip(X, GRAD, strict=True)]
    assert_same_bits(actual, stacked(samples))
    summed = both_ways(library.vjp, library.vmap(sb.rms_norm, (0, None)))(*put([GRAD, X, W]))
    assert_same_bits(summed, expected(sb.rms_norm, X, W))
    assert each(*put([GRAD[:0], X[:0].swapaxes(0, 1), W]))[2].shape == (0, 10)


@pytest.mark.parametrize("host", HOSTS)
def test_vmap_over_a_number_and_over_labels(host):
    put, library = HOSTS[host]
    rates = np.float32([0.5, 2, -1])
    actual = library.vmap(lambda t: sb.softmax(put(X), 1, temperature=t))(put(rates))
    wanted = [sb.softmax(X, 1, temperature=t) for t in rates[:2]]
    assert_same_bits(actual, np.stack([*wanted, np.full_like(X, np.nan)]))

    def total(x):
        return library.vmap(lambda labels: sb.cross_entropy(x, labels))(put(LABELS)).sum()

    one = sb.cross_entropy_and_grad(X[0], LABELS[0])[1]
    assert_same_bits(library.grad(total)(put(X[0])), 4 * one + 0)


def test_vmap_is_one_call():
    with torch.profiler.profile(acc_events=True) as profile:
        torch.vmap(sb.softmax)(torch.ones(500, 3))
    assert len(profile.events()) < 50
    text = str(jax.make_jaxpr(jax.vmap(sb.softmax))(X))
    assert (text.count("samebits_function"), "scan" in text) == (1, False)


def model(library):
    """A model with a derived gradient, two of its own, a cast and sums; and torch's like of it."""
    labels = LABELS[0, :2]
    if library is functional:
        return lambda x: (
            functional.cross_entropy(x * x.softmax(0), torch.tensor(labels).long())
            + (x[0] * (x - x.mean(1, True)) / (x.var(1, False, True) + 0.1).sqrt())
            .float()
            .double()
            .mean(0)
        )
    narrow, wide = (sb.Policy.parse(name).cast_to_compute for name in ("float32", "float64"))
    return lambda x: (
        sb.cross_entropy(x * sb.softmax(x, 0), labels)
        + sb.mean(wide(narrow(sb.layer_norm(x, x[0], eps=0.1))), 0)
    )


POINT = X[0, :2].astype(np.float64)
WAYS = {
    "jacfwd": lambda m, f: m.jacfwd(f),
    "jacfwd of jacfwd": lambda m, f: m.jacfwd(m.jacfwd(f)),
    "jacrev of jacfwd": lambda m, f: m.jacrev(m.jacfwd(f)),
    "hessian": lambda m, f: m.hessian(f),
}


@pytest.mark.parametrize(
    "case",
    some(
        itertools.product(HOSTS, WAYS),
        [("torch", "hessian"), ("torch", "jacfwd of jacfwd"), ("jax", "jacrev of jacfwd")],
    ),
    ids=str,
)
def test_forward_mode_and_higher_orders(case):
    host, way = case
    put, library = HOSTS[host]
    wanted = WAYS[way](torch.func, model(functional))(torch.tensor(POINT))
    with jax.enable_x64():
        derivative = WAYS[way](library, model(sb))
        actual = (jax.jit(derivative) if host == "jax" else derivative)(put(POINT))
    np.testing.assert_allclose(actual, wanted, atol=2e-6)


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_vectorized_jacobian(strategy):
    x = torch.tensor(POINT)
    actual = jacobian(model(sb), x, vectorize=True, strategy=strategy)
    np.testing.assert_allclose(actual, jacobian(model(functional), x), atol=1e-6)


def test_a_tangent_is_kept():
    with forward_ad.dual_level():
        d = forward_ad.make_dual(torch.tensor(X), torch.tensor(GRAD))
        ours, theirs = (
            forward_ad.unpack_dual(f(d, -1) + d).tangent for f in (sb.softmax, torch.softmax)
        )
        with pytest.raises(TypeError, match="get no gradient"):
            sb.softmax(torch.ones(3), temperature=d.sum().abs())
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_scan_checkpoint_linearize_and_transpose():
    def twice(x, w):
        step = jax.checkpoint(lambda x, w: (sb.rms_norm(x, w), None))
        return jax.lax.scan(step, x, jnp.stack([w, w]))[0]

    wanted = expected(lambda x, w: sb.rms_norm(sb.rms_norm(x, w), w), X, W)
    assert_same_bits(jax.jit(both_ways(jax.vjp, twice))(GRAD, X, W), wanted)
    linear = jax.linearize(sb.rms_norm, *JAX.put([X, W]))[1]
    assert_same_bits(jax.linear_transpose(linear, X, W)(GRAD), expected(sb.rms_norm, X, W)[1:])
    spread = jax.linear_transpose(lambda x: sb.sum(x, 0), X)(GRAD[0])[0]
    assert_same_bits(spread, np.broadcast_to(GRAD[0], X.shape))


@pytest.mark.parametrize(
    "change", [lambda g, x: sb.ops.sign(g), lambda g, x: g * g / 25, lambda g, x: g - 4 * x]
)
def test_a_gradient_that_is_not_linear_has_no_forward_mode(change):
    clipped = sb.function(gradient=lambda grad, y, x: change(grad, x))(lambda x: x)
    assert jax.grad(lambda x: 5 * clipped(x))(1.0) == 1
    for library, x in ((jax, jnp.ones(2)), (torch.func, torch.ones(2))):
        with pytest.raises(TypeError, match="has no forward mode"):
            library.jvp(clipped, (x,), (x,))


def test_a_sum_along_a_symbolic_length_is_refused():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 3"), np.float32)
    with pytest.raises(TypeError, match="symbolic length batch"):
        jax.export.export(jax.jit(lambda x: sb.mean(x, 0)))(shape)


def loss(x, w, labels=LABELS):
    return sb.cross_entropy(sb.rms_norm(x, w), labels)


@pytest.mark.parametrize(
    "case", some([(False, "x"), (True, "x"), (True, None, None, "x")], [(True, "x")]), ids=str
)
def test_meshes(case):
    explicit, *spec = case
    x = jax.device_put(X, sharding(*spec, devices=2, explicit=explicit))
    labels = jax.device_put(LABELS, sharding(*spec[:1], devices=2, explicit=explicit))
    with jax.set_mesh(x.sharding.mesh):
        value, gradients = jax.jit(jax.value_and_grad(loss, (0, 1)))(x, W, labels)
    assert_same_bits((value, *gradients), expected(loss, X, W, grad=1))
    assert gradients[0].sharding.is_equivalent_to(x.sharding, 3)
    if explicit:
        assert jax.eval_shape(sb.rms_norm, x, W).sharding.spec[: len(spec)] == tuple(spec)


@pytest.mark.parametrize("transform", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_shard_map(transform):
    mesh = sharding(devices=2).mesh
    specs = {"in_specs": (jax.P("x"), jax.P()), "out_specs": jax.P("x")}
    mapped = transform(jax.shard_map(sb.rms_norm, mesh=mesh, **specs))
    y, dx, dw = both_ways(jax.vjp, mapped)(*JAX.put([GRAD, X, W]))
    halves = [expected(sb.rms_norm, X[s], W, grad=GRAD[s])[2] for s in np.s_[:2, 2:]]
    assert_same_bits((y, dx, dw), (*expected(sb.rms_norm, X, W)[:2], halves[0] + halves[1]))


def test_torch_compile_with_changing_shapes_and_under_torch_func():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")

    def f(x, w, eps):
        return sb.mean(sb.layer_norm(x, w, bias=w, eps=eps), (0, 2), keepdims=True)

    compiled = torch.compile(f, backend=counter, fullgraph=True, dynamic=True)
    for n in range(3, 6):
        arrays = [torch.randn(shape, requires_grad=True) for shape in [(n, 7, n + 5), (n + 5,)]]
        results = [g(*arrays, n / 10) for g in (compiled, f)]
        assert_same_bits(*[(y, *torch.autograd.grad(y.sum(), arrays)) for y in results])
    assert counter.frame_count == 1
    each = torch.vmap(both_ways(torch.func.vjp, sb.rms_norm), (0, 0, None))
    arrays = TORCH.put([GRAD, X, W])
    assert_same_bits(
        torch.compile(each, backend="aot_eager", fullgraph=True)(*arrays), each(*arrays)
    )


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_torch_compile_of_forward_mode(backend):
    def by_transform(x):
        return torch.func.jvp(sb.silu, (x,), (x,))[1]

    def by_hand(x):
        with forward_ad.dual_level():
            d = forward_ad.make_dual(x, x)
            return forward_ad.unpack_dual(sb.silu(d) + d).tangent

    x = torch.tensor(X)
    for tangent in (by_transform, by_hand):
        assert_same_bits(torch.compile(tangent, backend=backend, fullgraph=True)(x), tangent(x))


def test_lengths_that_depend_on_the_data():
    class Loss(torch.nn.Module):
        def forward(self, x, w, labels):
            return loss(x[labels > 2], w, labels[labels > 2]) + sb.mean(x[labels > 0])

    arrays = *TORCH.put([X, W]), torch.tensor(LABELS)
    assert_same_bits(torch.export.export(Loss(), arrays).module()(*arrays), Loss()(*arrays))


@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
def test_jit_trace_with_trainable_weights_takes_another_batch():
    traced = torch.jit.trace(Norm(), torch.tensor(X))
    assert_same_bits(traced(torch.tensor(X[:, :2])), Norm()(torch.tensor(X[:, :2])))


class Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(W))

    def forward(self, x):
        return sb.mean(sb.rms_norm(x, self.weight), 0)


@pytest.mark.parametrize("strict", [False, True])
def test_export_takes_any_batch_and_trains(strict, tmp_path):
    batch = {"x": {0: torch.export.Dim("batch")}}
    program = torch.export.export(Norm(), (torch.tensor(X),), dynamic_shapes=batch, strict=strict)
    module, x = program.module(), torch.tensor(X[:3], requires_grad=True)
    y = module(x)
    actual = y, *torch.autograd.grad(y, [x, module.weight], torch.tensor(GRAD[0]))
    assert_same_bits(
        actual, expected(lambda *x: sb.mean(sb.rms_norm(*x), 0), X[:3], W, grad=GRAD[0])
    )
    fixed = torch.export.export(Norm(), (x.detach(),), strict=strict).module()
    assert_same_bits(torch.vmap(fixed)(x[None])[0], y)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        module(forward_ad.make_dual(x, x))
