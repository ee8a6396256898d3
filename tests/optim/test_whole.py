"""Rules that see a whole tensor: each operation, on every target and under every step option."""

import functools
import operator

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import samebits as sb
import samebits.optax
import samebits.torch

from support import (
    BACKENDS,
    JAXES,
    NATIVE,
    REFERENCE,
    SEVEN_BYTES,
    STOCHASTIC,
    Backend,
    as_dtype,
    assert_backends_agree,
    assert_same_bits,
    final,
    host,
    sharding,
    some,
)

TORCH, JAX = Backend("torch", True), Backend("jax", True)
MUON = functools.partial(sb.muon, 0.02, ns_steps=2, algorithm="auto")
WHOLE = {"muon": MUON, "adafactor": sb.adafactor, "lamb": functools.partial(sb.lamb, 0.02)}


class Kept(np.ndarray):
    """NumPy with a rule's spelling, in which a reduction keeps its axes."""

    def norm(self, axis=None):
        return np.sqrt((self * self).sum(axis))

    def _reduced(self, how, axis=None):
        return how(np.asarray(self), axis, keepdims=True).view(Kept)

    sum, mean = (
        functools.partialmethod(_reduced, np.sum),
        functools.partialmethod(_reduced, np.mean),
    )
    max, min = functools.partialmethod(_reduced, np.max), functools.partialmethod(_reduced, np.min)


FORMULAS = {
    "norm": lambda w, g: g * w.norm() / g.norm(),
    "rows and columns": lambda w, g: g / g.norm(axis=-1) - w.mean(-2) * g.sum((0, 2)),
    "extremes": lambda w, g: (g - g.min(1)) / abs(w).max(),
    "sums of sums": lambda w, g: (g - g.mean(-1)) * ((w - w.mean(0)) * g.mean(1)).sum(),
    "products": lambda w, g: (g @ w.mT) @ g + w @ (g.mT @ g),
    "one for a batch": lambda w, g: (g.mean(0) @ w.mT) @ w,
    "turned": lambda w, g: (g.T * 2).transpose((1, 2, 0)).mean(0).reshape((2, 1, 7)) + w,
    "as a matrix": lambda w, g: (
        g.reshape((6, -1)) @ (w.reshape((6, 7)).T @ g.reshape((6, 7)))
    ).reshape(w.shape),
    "repeated": lambda w, g: g.mean(-1) + w.size * w.ndim,
}


def rule_of(formula):
    @sb.rule
    def mine(weight, grad, moments, step, lr=1.0):
        return lr * formula(weight, grad), {}

    return mine


def problem(rng, shapes, dtype="bfloat16", steps=3):
    def draw():
        return {str(i): as_dtype(rng.normal(size=shape), dtype) for i, shape in enumerate(shapes)}

    return draw(), [draw() for _ in range(steps)]


@pytest.mark.parametrize("name", FORMULAS)
def test_each_operation_against_numpy_and_on_other_targets(rng, name, full):
    weight, grad = rng.normal(size=(2, 2, 3, 7))
    rule = rule_of(FORMULAS[name])
    expected = weight + FORMULAS[name](weight.view(Kept), grad.view(Kept))
    np.testing.assert_allclose(final(rule(), weight, [grad], REFERENCE)[0], expected, rtol=1e-11)
    backends = BACKENDS if full else [REFERENCE, NATIVE]
    backends = [x for x in backends if x.has("bfloat16")]
    assert_backends_agree(functools.partial(rule, 0.01), *problem(rng, [(2, 3, 7)]), backends)


@settings(max_examples=25)
@given(st.lists(st.integers(1, 40), max_size=3), st.data())
def test_a_sum_has_the_bits_of_the_function(shape, data):
    axes = data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)) if shape else None
    axes = axes and tuple(axes)
    grad = np.random.default_rng(len(shape)).normal(size=shape).astype(np.float32)
    weight, _ = final(rule_of(lambda w, g: g.sum(axes))(compiled=False), 0 * grad[...], [grad])
    assert_same_bits(weight, np.broadcast_to(sb.sum(grad, axes, keepdims=True), shape))


@pytest.mark.parametrize("shape", [(193, 193), (2, 250, 250)])
def test_a_product_has_the_bits_of_the_function_though_half_is_a_mirror_image(rng, shape):
    grad = rng.normal(size=shape).astype(np.float32)
    for factors in (lambda g: (g, g)), (lambda g: (g, g.mT)), (lambda g: (g.mT, g)):
        rule = rule_of(lambda w, g, factors=factors: operator.matmul(*factors(g)))
        expected = sb.matmul(*(x.copy() for x in factors(grad)))
        assert_same_bits(final(rule(), 0 * grad, [grad])[0], expected)


SHAPES = [(6, 64), (9, 4), (5,), (), (1, 3), (0, 3), (2, 3, 4)]
STEP_OPTIONS = {"accumulate": 2, "max_grad_norm": 1.0, "loss_scale": sb.LossScale(4.0, 2)}


@pytest.mark.parametrize("storage", some([SEVEN_BYTES, STOCHASTIC, {}], [SEVEN_BYTES]), ids=str)
@pytest.mark.parametrize("rule", WHOLE)
def test_every_step_option_and_odd_shapes(rng, rule, storage, full):
    params, gradients = problem(rng, SHAPES if full else SHAPES[:4], steps=8)
    gradients[2]["0"][3, 3] = np.inf
    make = functools.partial(WHOLE[rule], **STEP_OPTIONS, **storage)
    assert_backends_agree(make, params, gradients, [REFERENCE, TORCH, *JAXES[1:] * full])


@pytest.mark.parametrize("backend", [REFERENCE, NATIVE], ids=str)
@pytest.mark.parametrize("rule", WHOLE)
def test_a_skipped_step_or_a_missing_gradient_leaves_no_trace(rng, rule, backend):
    params, (first, bad, last) = problem(rng, [(9, 4), (9, 4)])
    bad["1"][0, 0] = np.nan
    opt = WHOLE[rule](skip_nonfinite=True, compiled=backend.compiled)
    weights, state = final(opt, params, [first, last], backend)
    found, skipped = final(opt, params, [first, bad, last], backend)
    assert (skipped.skipped, skipped.step) == (1, 2)
    assert_same_bits((found, skipped.buffers), (weights, state.buffers))

    turns = [grads | {name: None} for grads in (first, last) for name in "01"]
    found, halves = final(opt, params, turns, backend)
    assert_same_bits((found, halves.buffers), (weights, state.buffers))


@pytest.mark.parametrize("rule", WHOLE)
def test_a_leaf_does_not_depend_on_its_layout_or_its_neighbours(rng, rule):
    params, gradients = problem(rng, [(9, 4)] * 50, steps=2)
    together, _ = final(WHOLE[rule](), params, gradients, JAX)
    alone = [{"49": np.asfortranarray(tree["49"])} for tree in (params, *gradients)]
    weights, opt = alone[0], WHOLE[rule]()
    state = opt.init(weights)
    for grads in alone[1:]:
        weights, state = opt.step(weights, grads, state, donate=True)
    assert_same_bits(weights["49"], together["49"])


MESHES = [(rule, explicit) for rule in WHOLE for explicit in (False, True)]


@pytest.mark.parametrize("case", some(MESHES, MESHES[1::2] + MESHES[2:3]), ids=str)
def test_sharded_arrays_give_the_bits_of_one_device(rng, case):
    rule, explicit = case
    params, gradients = problem(rng, [(8, 12), (12, 8)], steps=2)
    opt = WHOLE[rule](max_grad_norm=1.0, **STOCHASTIC)
    places = {"0": sharding("x", explicit=explicit), "1": sharding(None, "x", explicit=explicit)}
    with jax.set_mesh(places["0"].mesh):
        weights, step = jax.device_put(params, places), jax.jit(opt.step)
        state = opt.init(weights)
        for grads in gradients:
            weights, state = step(weights, jax.device_put(grads, places), state)
    assert_same_bits((weights, state), final(opt, params, gradients))
    for name, place in places.items():
        assert weights[name].sharding.is_equivalent_to(place, 2)


@pytest.mark.parametrize(("backend", "count"), [(JAX, 40), (JAXES[2], 1)], ids=str)
def test_a_step_that_jax_cuts_into_several_calls_keeps_sums_of_rows_and_columns_apart(
    rng, backend, count
):
    """With so many rows, a function's two launches would become one."""
    params, gradients = problem(rng, [(512, 32)] * count, "float32", steps=1)
    assert_backends_agree(sb.adafactor, params, gradients, [NATIVE, backend])


def test_shard_map_is_warned_of():
    opt, place = sb.lamb(), sharding("x")

    def step(weight):
        return opt.step(weight, weight, opt.init(weight))[0]

    mapped = jax.shard_map(step, mesh=place.mesh, in_specs=place.spec, out_specs=place.spec)
    with pytest.warns(RuntimeWarning, match="lamb would take for the whole"):
        jax.jit(mapped).lower(jax.numpy.ones((4, 2)))


@pytest.mark.parametrize("rule", some(WHOLE, ["muon"]))
def test_vmap_steps_each_model_by_itself(rng, rule):
    params, (grads,) = problem(rng, [(2, 4, 6)], "float32", steps=1)
    opt = WHOLE[rule]()
    found = jax.jit(jax.vmap(lambda w, g: opt.step(w, g, opt.init(w))[0]))(params["0"], grads["0"])
    alone = [final(opt, w, [g])[0] for w, g in zip(params["0"], grads["0"], strict=True)]
    assert_same_bits(found, np.stack(alone))


def test_a_step_can_be_differentiated(rng):
    weight, grad = rng.normal(size=(2, 3, 4)).astype(np.float32)
    opt = rule_of(lambda w, g: (g @ w.T) @ g / g.norm())()
    found = jax.grad(lambda g: opt.step(JAX.put(weight), g, opt.init(g))[0].sum())(JAX.put(grad))
    expected = jax.grad(lambda g: ((g @ weight.T) @ g / jax.numpy.linalg.norm(g)).sum())(grad)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("way", ["compiled", "released"])
def test_torch_compile_and_released_gradients(rng, way):
    params, gradients = problem(rng, [(9, 4), (5,)])
    weights = {k: x.requires_grad_() for k, x in TORCH.put(params).items()}
    opt = samebits.torch.Adafactor(weights.items(), release_gradients=way == "released")
    step = torch.compile(opt.step, backend="aot_eager") if way == "compiled" else opt.step
    for grads in TORCH.put(gradients):
        torch.autograd.backward(list(weights.values()), list(grads.values()))
        step()
        opt.zero_grad()
    assert_same_bits(samebits.torch.to_functional(opt), final(sb.adafactor(), params, gradients))


def test_a_moment_of_a_row_stays_wide_in_every_storage(rng):
    params, gradients = problem(rng, [(1, 64), (64,)])
    weights, state = final(sb.adafactor(), params, gradients)
    _, small = sb.adafactor(**SEVEN_BYTES).convert(weights, state)
    assert_same_bits(small.buffers["col_var"], state.buffers["col_var"])
    assert host(small.buffers["col_var"]["0"]).shape == (1, 64)
    assert small.buffers["variance_int8"]["1"].dtype == np.int8


@pytest.mark.parametrize("shape", [(), (3,), (2, 3, 4)])
def test_muon_refuses_other_ranks_with_a_remedy_that_works(rng, shape):
    params, gradients = problem(rng, [(3, 4), shape])
    with pytest.raises(ValueError, match=r"'1' has shape .* Pass algorithm='auto' to step"):
        sb.muon().init(params)
    found, _ = final(sb.muon(algorithm="auto", adamw_lr_ratio=0.5), params, gradients)
    assert_same_bits(found["1"], final(sb.adamw(5e-4, weight_decay=0.1), params, gradients)[0]["1"])


def test_overrides_give_embeddings_to_adamw(rng):
    params, gradients = problem(rng, [(3, 4), (3, 4)])
    _, state = final(sb.muon(overrides={"1": {"algorithm": "adamw"}}), params, gradients)
    kept = {
        slot: [k for k, x in tree.items() if x is not None] for slot, tree in state.buffers.items()
    }
    assert kept.pop("remainder") == ["0", "1"]
    assert kept == {"momentum_buffer": ["0"], "exp_avg": ["1"], "exp_avg_sq": ["1"]}


@pytest.mark.parametrize("key", ["betas", "use_muon"])
def test_muon_refuses_the_keys_of_other_implementations(key):
    with pytest.raises(ValueError, match=f"ignore a group's '{key}'. Set (adamw_betas|algorithm)"):
        samebits.torch.Muon([{"params": [torch.ones(2, 2)], key: False}])


MISTAKES = {
    "cannot multiply": lambda w, g: g @ g,
    "axis 2 is out of bounds": lambda w, g: g.sum(2),
    r"returns \(4, 3\) as the change": lambda w, g: g.T,
    "broadcast": lambda w, g: g + g.T,
    "keeps its axes": lambda w, g: g.mean(0).sum(keepdims=False),
    "reshape": lambda w, g: g.reshape((5, -1)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_shapes_that_do_not_fit_name_the_parameter(message):
    with pytest.raises(ValueError, match=rf"(?si)'w' has shape \(3, 4\).*{message}"):
        rule_of(MISTAKES[message])().init({"w": np.ones((3, 4))})


def test_a_rule_may_reshape_a_mere_number():
    rule = sb.rule(lambda w, g, moments, step, lr=2.0: (lr.reshape(1, 1) * g, {}))
    assert final(rule(), np.ones((1, 2)), [np.ones((1, 2))])[0].tolist() == [[3, 3]]


def test_a_complex_weight_is_refused():
    with pytest.raises(TypeError, match=r"'w' is complex64, but lamb .* as two parameters"):
        sb.lamb().init({"w": np.ones(3, np.complex64)})


@pytest.mark.parametrize("name", ["weight", "self", "rule", "cls", "values", "given", "args"])
def test_a_hyperparameter_may_have_any_name(name):
    scope = {}
    exec(f"def mine(w, g, m, t, lr=1.0, {name}=1.0): return lr * {name} * g, {{}}", scope)
    rule, ones = sb.rule(scope["mine"]), np.ones(2, np.float32)
    assert final(rule(**{name: 3.0}), ones, [ones])[0].tolist() == [4, 4]
    tx = samebits.optax.from_rule(rule, **{name: 3.0})
    assert tx.update(ones, tx.init(ones), ones)[0].tolist() == [3, 3]
