"""What `reproducible` takes and returns, how it composes, and what it refuses."""

import re

import equinox as eqx
import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.experimental import checkify

import samebits as sb
from samebits.jax import reproducible

from support import assert_same_bits, some

X, W = (np.random.default_rng(i).standard_normal((16, 40), np.float32) for i in range(2))
KEY = jax.random.key(0)


def loss(w, x):
    return jnp.tanh(x * w[0] + w[1]).sum() + (jnp.exp(x @ w.T / 9) * x[..., :16]).mean()


def assert_same(actual, expected):
    assert_same_bits(jax.tree.leaves(actual), jax.tree.leaves(expected))


TRANSFORMS = {
    "grad": jax.grad,
    "value_and_grad": lambda f: jax.value_and_grad(f, (0, 1)),
    "jvp": lambda f: lambda w, x: jax.jvp(f, (w, x), (x, w)),
    "second gradient": lambda f: lambda w, x: jax.vjp(jax.grad(f), w, x)[1](x),
    "hessian by a vector": lambda f: lambda w, x: jax.jvp(jax.grad(f), (w, x), (x, w)),
    "jacfwd": jax.jacfwd,
    "gradients of items": lambda f: jax.vmap(jax.grad(f), (None, 0)),
    "gradient of vmap": lambda f: lambda w, x: jax.vjp(jax.vmap(f, (None, 0)), w, x)[1](x[:, 0]),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
}


@pytest.mark.parametrize(
    "name", some(TRANSFORMS, ["grad", "jvp", "gradient of vmap", "checkpoint"])
)
def test_a_transformation_from_outside_leaves_no_arithmetic_to_xla(name):
    outside, stock = TRANSFORMS[name](reproducible(loss)), TRANSFORMS[name](loss)
    text = jax.jit(outside).lower(W, X).compile().as_text()
    left = re.findall(r"= f32\S+ (add|multiply|divide|dot|reduce|tanh)\(", text)
    assert left == ["add"] * (name == "second gradient")  # There, two calls read one array.
    found = outside(W, X)
    assert_same(jax.jit(outside)(W, X), found)
    for a, b in zip(*map(jax.tree.leaves, (found, stock(W, X))), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)


def test_values_that_it_closes_over_get_their_gradients():
    closing = jax.grad(lambda w: reproducible(lambda x: loss(w, x))(X))
    assert_same(closing(W), reproducible(jax.grad(loss))(W, X))


def test_each_call_sees_what_the_function_closes_over_now():
    factors = [2.0]
    function = reproducible(lambda x: x * factors[0])
    first, factors[0] = function(X), 3.0
    assert_same([first, function(X)], [X * 2, X * 3])


def test_a_gradient_with_integers_and_unused_results():
    def function(x, i):
        return x[i].sum(), (x.argmax(), jnp.sqrt(x - 100))

    grad, _ = jax.grad(reproducible(function), has_aux=True)(X, jnp.array([1, 1, 3]))
    assert np.asarray(grad[:4, 0]).tolist() == [0, 2, 0, 1]


def test_vmap_leaves_shared_results_unmapped_and_takes_a_named_axis():
    def function(w, x):
        return lax.psum(x * w[0], "i"), w * 2, x

    found = jax.vmap(reproducible(function), (None, 0), (None, None, 0), "i")(W, X)
    assert_same(found, [sb.sum(X * W[0], 0), W * 2, X])


def test_a_scan_outside_keeps_no_copy_of_a_weight_for_each_step():
    layer = reproducible(lambda w, x: jnp.tanh(x @ w))

    def total(w):
        return lax.scan(lambda x, _: (layer(w, x), None), X, length=7)[0]

    residuals = jax.tree.leaves(jax.eval_shape(lambda w: jax.vjp(total, w)[1], W.T @ W))
    assert (7, 16, 40) in [x.shape for x in residuals]
    assert (7, 40, 40) not in [x.shape for x in residuals]


def test_a_checkpoint_saves_memory():
    def needs(wrap):
        layer = wrap(lambda x, _: (jnp.sin(jnp.sin(jnp.sin(x @ x) @ x) @ x), None))
        function = jax.grad(lambda x: lax.scan(layer, x, length=8)[0].sum())
        compiled = jax.jit(reproducible(function)).lower(jnp.ones((128, 128))).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert needs(jax.checkpoint) < 0.6 * needs(lambda function: function)


def test_a_checkpoint_is_hidden_from_the_search_for_common_parts():
    function = jax.grad(lambda x: jax.checkpoint(jnp.sin)(x @ x.T).sum())
    assert "optimization_barrier" in jax.jit(reproducible(function)).lower(X).as_text()


def test_a_linear_call_has_its_own_transpose():
    def function(x):
        return jax.custom_derivatives.linear_call(lambda _, x: x * 3, lambda _, g: g * 0.3, (), x)

    result, pull_back = jax.vjp(reproducible(function), X)
    assert_same([result, pull_back(X)], [X * 3, X * 0.3])


def test_donation():
    def step(w, x):
        return w - 0.1 * jax.grad(loss)(w, x)

    w = jnp.array(W)
    address, expected = w.unsafe_buffer_pointer(), reproducible(step)(W, X)
    new = jax.jit(reproducible(step), donate_argnums=0)(w, X)
    assert (w.is_deleted(), new.unsafe_buffer_pointer()) == (True, address)
    assert_same(new, expected)


def test_leaves_that_are_no_arrays_pass_as_they_are():
    @reproducible
    def function(tree, *, count, name):
        """Its docstring."""
        return {name: tree["act"](tree["x"][:count]) if tree["on"] else None, "rate": tree["rate"]}

    found = function({"x": X, "act": abs, "on": True, "rate": 0.1}, count=2, name="y")
    assert (found["rate"], type(found["rate"]), function.__doc__) == (0.1, float, "Its docstring.")
    assert_same(found["y"], abs(X[:2]))


def test_weak_types_stay_weak():
    found = reproducible(lambda x: (jnp.sqrt(x), jnp.ones(()) * x))(jnp.asarray(2.0))
    assert [x.weak_type for x in found] == [True, False]


def test_objects_of_nnx_are_changed_for_the_caller_and_stay_tied():
    class Tied(nnx.Module):
        def __init__(self):
            self.first = self.second = nnx.BatchNorm(40, rngs=nnx.Rngs(0))
            self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

        def __call__(self, x):
            self.seen = nnx.Intermediate(x)
            return self.dropout(self.second(self.first(x) + 1))

    stock = Tied()
    stock(X)
    for call in [
        lambda model: reproducible(model)(X),
        lambda model: reproducible(model.__call__)(X),
        lambda model: reproducible(Tied.__call__)(self=model, x=X),
        lambda model: nnx.jit(reproducible(lambda model: model(X)))(model),
        lambda model: reproducible(nnx.jit(lambda model: model(X)))(model),
    ]:
        call(model := Tied())
        assert model.first is model.second
        assert (model.dropout.rngs.count[...], model.seen.shape) == (1, X.shape)
        np.testing.assert_allclose(model.first.mean[...], stock.first.mean[...], rtol=1e-5)


def test_a_variable_may_be_changed_and_a_tie_undone():
    def change(count, a, b):
        count[...] += 1
        b.kernel = b.kernel.copy()

    count, (a, b) = nnx.Param(jnp.ones(())), (nnx.Linear(2, 2, rngs=nnx.Rngs(0)) for _ in "ab")
    b.kernel = a.kernel
    reproducible(change)(count, a, b)
    assert (count[...], a.kernel is b.kernel) == (2, False)


def test_a_module_of_an_outer_trace_is_only_read():
    teacher, dropout = nnx.Linear(40, 3, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    expected = sb.linear(X, teacher.kernel[...].T)
    for lift in (jax.jit, jax.vmap, jax.checkpoint):
        assert_same(lift(reproducible(teacher))(X), expected)
    both = reproducible(lambda dropout, teacher: dropout(teacher(X)))
    nnx.jit(lambda dropout: both(dropout, teacher))(dropout)
    with pytest.raises(flax.errors.TraceContextError):
        jax.jit(reproducible(dropout))(X)
    assert (dropout.rate, dropout.rngs.count[...]) == (0.5, 1)


def test_every_platform_takes_the_branch_of_a_cpu():
    function = reproducible(lambda x: lax.platform_dependent(x, cpu=jnp.flip, default=jnp.sort))
    assert_same(function(X), np.flip(X))
    text = jax.export.export(jax.jit(function), platforms=["tpu"])(X).mlir_module()
    assert ("stablehlo.reverse" in text, "stablehlo.sort" in text) == (True, False)


def test_checkify_from_outside():
    error, found = checkify.checkify(reproducible(loss))(W, X)
    assert error.get() is None
    assert_same(found, reproducible(loss)(W, X))


@pytest.mark.parametrize("exponent", [2, 3, 3.0, -2.0, -1, 0.5, -0.5, 1.0, 5, 1.7])
def test_a_power_is_the_same_whether_or_not_its_exponent_is_traced(exponent):
    x, power = np.float32([*X.flat, 0, -0.0, np.inf, -np.inf]), reproducible(jnp.power)
    found = power(x, exponent)
    assert_same(jax.jit(power)(x, exponent), found)
    with np.errstate(all="ignore"):
        expected = np.float64(x) ** np.full(len(x), exponent, float)
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_a_module_of_equinox_is_a_function_and_its_checks_work():
    model = eqx.nn.Linear(40, 3, key=KEY)
    assert_same(reproducible(model)(X[0]), sb.linear(X[0], model.weight, model.bias))
    checked = reproducible(lambda x: eqx.error_if(x, x.sum() > 0, "too large") * 2)
    assert_same(checked(-abs(X)), -abs(X) * 2)


OPTIMIZERS = "adam adamw sgd lion rmsprop adagrad adafactor lamb lars radam novograd yogi muon"


@pytest.mark.parametrize("name", some(OPTIMIZERS.split(), ["adafactor", "lamb", "muon"]))
def test_stock_optax(name):
    tx = getattr(optax.contrib if name == "muon" else optax, name)(0.01)

    def train(w):
        def step(both, _):
            updates, state = tx.update(jax.grad(loss)(both[0], X), both[1], both[0])
            return (optax.apply_updates(both[0], updates), state), None

        return lax.scan(step, (w, tx.init(w)), length=3)[0][0]

    found = reproducible(train)(W)
    np.testing.assert_allclose(found - W, train(W) - W, atol=1e-5)
    with jax.enable_x64():
        assert_same(jax.jit(reproducible(train))(W), found)


def test_our_optimizers_keep_their_bits_within():
    def run(rate, w):
        schedule = sb.schedules.cosine(rate, 10, stop_lr=0.0)
        opt = sb.adamw(schedule, weights="stochastic", max_grad_norm=1.0)
        return opt.step(w, w * 2, opt.init(w))

    for function in (run, jax.vmap(run, (None, 0))):
        given = jnp.float32(0.1), jnp.asarray(W, jnp.bfloat16)
        assert_same(jax.jit(reproducible(function))(*given), jax.jit(function)(*given))


FLAGS = {
    "disable_jit": True,
    "debug_nans": True,
    "enable_checks": True,
    "check_tracer_leaks": True,
    "numpy_rank_promotion": "raise",
    "numpy_dtype_promotion": "strict",
    "default_matmul_precision": "bfloat16",
}


@pytest.mark.parametrize("flag", some(FLAGS, ["disable_jit", "default_matmul_precision"]))
def test_flags_of_jax_change_no_bit(flag):
    def function(x):
        return jnp.sort(x @ x.T).cumsum(0)[jnp.array([1, 1])].max(1).sum()

    expected = reproducible(jax.grad(function))(X)
    with getattr(jax, flag)(FLAGS[flag]):
        assert_same(jax.grad(reproducible(function))(X), expected)


def test_prints_come_in_order(capsys):
    def function(x):
        for i in range(2):
            jax.debug.print("{}", x + i, ordered=True)

    jax.jit(reproducible(function))(np.float32(1.5))
    jax.effects_barrier()
    assert capsys.readouterr().out.split() == ["1.5", "2.5"]


def eigenvalues(x):
    return jnp.linalg.eigvalsh(x @ x.T)


PLACES = {
    "eager": lambda f: reproducible(f),
    "jit": lambda f: jax.jit(reproducible(f)),
    "grad": lambda f: jax.grad(reproducible(lambda x: f(x)[0])),
    "scan": lambda f: reproducible(lambda x: lax.map(jax.checkpoint(f), x[None])),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_refusal_names_the_primitive_the_line_and_a_remedy(place):
    with pytest.raises(NotImplementedError, match="cannot make eigh give the same bits") as error:
        PLACES[place](eigenvalues)(X)
    assert "return jnp.linalg.eigvalsh(x @ x.T)" in str(error.value)
    assert 'allow=["eigh"]' in str(error.value)


REFUSED = {
    "bessel_i0e": jax.scipy.special.i0e,
    "convert_element_type on float8_e4m3fn": lambda x: x.astype(jnp.float8_e4m3fn),
    "dot_general on complex64": lambda x: (x + 1j) @ x.T,
    "fft of length 2053": lambda x: jnp.fft.fft(x[0], 2053),
    "pure_callback": lambda x: jax.pure_callback(np.sin, x, x),
    "random_bits with a key<rbg>": lambda x: jax.random.bits(jax.random.key(0, impl="rbg"), (3,)),
    "rng_uniform": lambda x: lax.rng_uniform(1, 2, (3,)),
    "scatter with a function to apply": lambda x: x.at[0].apply(jnp.sin),
    "scatter-mul without unique_indices=True": lambda x: x.at[np.int32([0, 0])].multiply(x[:2]),
    "polygamma of any order but": lambda x: lax.polygamma(2.0, abs(x)),
    "qr with pivoting": lambda x: lax.linalg.qr(x, pivoting=True)[0],
}


@pytest.mark.parametrize("case", REFUSED)
def test_each_remedy_works(case):
    function = REFUSED[case]
    with pytest.raises(NotImplementedError, match=f"cannot make {re.escape(case)}") as error:
        reproducible(function)(X)
    allow = re.search(r'allow=\["(.*)"\]', str(error.value))[1]
    found, stock = reproducible(function, [allow])(X), function(jnp.asarray(X))
    np.testing.assert_allclose(np.complex64(found), np.complex64(stock), rtol=1e-4, atol=1e-4)


def test_what_is_allowed_is_so_there_and_only_there():
    inner = reproducible(eigenvalues, lax.linalg.eigh_p)
    assert_same(reproducible(reproducible(eigenvalues), "eigh")(X), reproducible(inner)(X))
    with pytest.raises(NotImplementedError, match="eigh"):
        reproducible(lambda x: (inner(x), eigenvalues(x)))(X)


def test_an_allowed_primitive_is_ours_wherever_it_can_be():
    def products(x):
        return x @ x.T, (x + 1j) @ x.T

    function = jax.jit(reproducible(products, ["dot_general"]))
    # On some CPUs XLA's product has our bits by chance, so ask which products are left to it.
    left = re.findall(r"stablehlo.dot_general.*-> (.*)", function.lower(X).as_text())
    assert left == ["tensor<16x16xcomplex<f32>>"]
    assert_same(function(X)[0], sb.matmul(X, X.T))


def test_a_result_that_nothing_reads_is_not_refused():
    assert_same(reproducible(lambda x: (eigenvalues(x), x * 2)[1])(X), X * 2)


def test_references_are_refused_before_they_are_written():
    total = jax.new_ref(jnp.zeros(40))

    def add(x):
        total[...] += x.sum(0)

    with pytest.raises(TypeError, match="return the new value"):
        jax.jit(reproducible(add))(X)
    assert not total[...].any()
    with pytest.raises(TypeError, match="return the new value"):
        jax.jit(reproducible(jax.jit(lambda x: jax.new_ref(x)[0])))(X)


def test_bad_arguments():
    with pytest.raises(TypeError, match="takes a function first"):
        reproducible(["eigh"])
    with pytest.raises(TypeError, match="allow takes names"):
        reproducible(loss, [jnp.linalg.eigh])
