"""jax.jit and torch.compile change no bit, whatever the user's program around the step."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code

import samebits as sb
import samebits.torch
from samebits.targets.xla import ffi

from support import (
    JAXES,
    MASTER,
    NATIVE,
    REFERENCE,
    STOCHASTIC,
    STORAGES,
    SWITCHES,
    Backend,
    as_dtype,
    assert_backends_agree,
    assert_runs_agree,
    assert_same_bits,
    final,
    label,
    problem,
    sharding,
    some,
    train,
)

JAX, TORCH = Backend("jax", True), Backend("torch", True)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def follow(step, opt, params, gradients, put):
    params = put(params)
    state = opt.init(params)
    for grads in gradients:
        params, state = step(params, put(grads), state)
        yield params, state


@pytest.mark.parametrize("case", some(range(len(SWITCHES)), [14]), ids=lambda i: label(SWITCHES[i]))
def test_every_switch_dtype_and_storage(rng, case, full):
    """Each combination of switches runs on every dtype, and the storages take turns."""
    storage = STORAGES[case % len(STORAGES)]
    leaves = {d: ((4, 11), d) for d in ("float32", "bfloat16", "float16")}
    params, gradients = problem(rng, leaves, 100 if full else 15)
    make = functools.partial(sb.adam, **SWITCHES[case], **storage)
    opt, donating = make(), functools.partial(make().step, donate=True)
    jitted = jax.jit(opt.step, donate_argnums=(0, 2))
    runs = {
        "NumPy eager": train(make(compiled=False), params, gradients, REFERENCE),
        "torch": train(opt, params, gradients, TORCH),
        "torch.compile": follow(
            torch.compile(donating, fullgraph=True), opt, params, gradients, TORCH.put
        ),
        "JAX": follow(opt.step, opt, params, gradients, JAX.put),
        "jax.jit": follow(jitted, opt, params, gradients, JAX.put),
    }
    put = functools.partial(jax.device_put, device=sharding("x"))

    def steady(params, grads, state):  # Or the scalars would move, and cost a second compilation.
        place = lambda x: x if x.ndim == 2 else jax.device_put(x, sharding())  # noqa: E731
        return jitted(params, grads, jax.tree.map(place, state))

    runs["jax.jit on 4 devices"] = follow(steady, opt, params, gradients, put)
    assert_runs_agree(runs)


@pytest.mark.parametrize("dtype", some(["float64", "complex64"], ["complex64"]))
@pytest.mark.full
def test_jax_one_operation_at_a_time_and_wide_dtypes(rng, dtype):
    params, gradients = problem(rng, {"a": ((7,), dtype), "b": ((7,), "bfloat16")}, 1)
    assert_backends_agree(
        functools.partial(sb.adamw, **STOCHASTIC), params, gradients, [NATIVE, *JAXES]
    )


@pytest.fixture
def small(rng):
    return problem(rng, {"a": ((4, 9), "bfloat16"), "b": ((4,), "float32")}, 5)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("backend", JAXES[1:], ids=str)
def test_scan_cond_traced_hyperparameters_and_a_state_made_inside(small, backend, x64):
    params, gradients = small

    @jax.jit
    def run(params, gradients, lr, beta):
        opt = sb.adamw(lr, (beta, 0.99), **STOCHASTIC)

        def body(carry, grads):
            step = lambda: opt.step(carry[0], grads, carry[1])  # noqa: E731
            return jax.lax.cond(carry[1].step < 4, step, lambda: carry), None

        return jax.lax.scan(body, (params, opt.init(params)), gradients)[0]

    with jax.enable_x64(x64):
        stacked = jax.tree.map(lambda *xs: np.stack(xs), *gradients)
        actual = run(backend.put(params), backend.put(stacked), 0.1, 0.7)
    assert_same_bits(actual, final(sb.adamw(0.1, (0.7, 0.99), **STOCHASTIC), params, gradients[:4]))


def test_the_users_arithmetic_does_not_merge_with_ours(rng):
    w, g = as_dtype(rng.normal(size=(2, 4096)), "float32")
    opt, half, k = sb.adamw(), as_dtype(g, "bfloat16"), np.float32(0.3)

    @jax.jit
    def step(w, g, half):
        return opt.step([w * k, w], [g * k, half * half], opt.init([w, w]))

    expected = final(opt, [w * k, w], [[g * k, half * half]])
    assert_same_bits(step(*Backend("xla", True).put([w, g, half])), expected)


def test_vmap_over_weights_and_rates(small):
    params, (grads, other, *_) = small
    rates = np.float32([0.1, 0.003])

    def step(grads, lr):
        opt, start = sb.adamw(lr, **STOCHASTIC), JAX.put(params)
        return opt.step(start, grads, opt.init(start))

    batched = jax.jit(jax.vmap(step))(jax.tree.map(lambda *xs: np.stack(xs), grads, other), rates)
    for i, own in enumerate([grads, other]):
        expected = final(sb.adamw(rates[i], **STOCHASTIC), params, [own])
        assert_same_bits(jax.tree.map(lambda x: x[i], batched), expected)  # noqa: B023


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_grad_through_steps_matches_optax(rng, dtype):
    import optax

    w, *gradients = jnp.array(as_dtype(rng.normal(size=(3, 16)), dtype))

    def ours(w, lr, beta):
        opt = sb.adamw(lr, (beta, 0.9), weight_decay=0.1)
        state = opt.init(w)
        for grad in gradients:
            w, state = opt.step(w, grad, state)
        return w.astype(jnp.float32).sum()

    def theirs(w, lr, beta):
        opt, w = optax.adamw(lr, beta, 0.9, weight_decay=0.1), w.astype(jnp.float32)
        state = opt.init(w)
        for grad in gradients:
            updates, state = opt.update(grad.astype(jnp.float32), state, w)
            w += updates
        return w.sum()

    found, expected = (jax.jit(jax.grad(f, (0, 1, 2)))(w, 0.1, 0.8) for f in (ours, theirs))
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(
            np.float32(a), np.float32(b), rtol=1e-4 if dtype == "float32" else 2e-2
        )


def test_export_holds_no_native_call(small):
    opt, (params, gradients) = sb.adamw(), small
    arguments = JAX.put(params), JAX.put(gradients[0]), opt.init(JAX.put(params))
    exported = jax.export.export(jax.jit(opt.step))(*arguments)
    assert "custom_call @samebits" not in exported.mlir_module()
    assert_same_bits(exported.call(*arguments), final(opt, params, gradients[:1]))


@pytest.mark.parametrize("explicit", [False, True])
def test_sharding_is_kept_and_nothing_is_gathered(rng, explicit):
    params, (grads,) = problem(rng, {"w": ((6, 8), "bfloat16")}, 1)
    opt, place = sb.adamw(moments="bfloat16"), sharding(None, "x", explicit=explicit)
    arguments = jax.device_put((params, grads), place)
    arguments += (opt.init(arguments[0]),)
    compiled = jax.jit(opt.step).lower(*arguments).compile()
    new, state = compiled(*arguments)
    assert not any(op in compiled.as_text() for op in ("all-gather", "all-reduce", "all-to-all"))
    assert all(x.sharding.is_equivalent_to(place, 2) for x in jax.tree.leaves((new, state.buffers)))
    assert_same_bits((new, state), final(opt, params, [grads]))


def test_on_one_cpu_the_step_is_one_native_call_in_place():
    opt, w = sb.adamw(), jnp.ones(100_000, jnp.bfloat16)
    arguments = w, w + 1, opt.init(w)
    compiled = jax.jit(opt.step, donate_argnums=(0, 2)).lower(*arguments).compile()
    assert compiled.as_text().count('custom_call_target="samebits') == 1
    assert compiled.memory_analysis().temp_size_in_bytes < 1000
    address = w.unsafe_buffer_pointer()
    w, state = compiled(*arguments)
    assert w.unsafe_buffer_pointer() == address
    new, _ = opt.step(w, w + 1, state, donate=True)
    assert (new.unsafe_buffer_pointer(), w.is_deleted()) == (address, True)


@pytest.mark.parametrize(
    "fault", some([{"minor": 9999}, {"execute": 77}], [{"execute": 77}]), ids=str
)
def test_a_failed_handshake_warns_once_and_changes_no_bit(fault):
    code = f"""
import warnings, jax.numpy as jnp, numpy as np, samebits as sb
from samebits.targets.xla import ffi
ffi._PROTOCOL.update({fault})
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for size in (3, 4):
        opt, w = sb.adamw(), np.linspace(0, 1, size, dtype=np.float32)
        digests = {{sb.digest(opt.step(x, x, opt.init(x))) for x in (w, jnp.array(w))}}
        assert len(digests) == 1
assert ["cannot call its native kernels" in str(w.message) for w in caught] == [True], caught
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=200)
    assert ffi.works()


def test_bad_input_is_refused_while_tracing():
    w, opt = jnp.ones(3), sb.adamw()
    with pytest.raises(ValueError, match="gradient of '0' has shape"):
        jax.jit(opt.step)(w, jnp.ones(4), opt.init(w))
    with pytest.raises(ValueError, match="lr has already been rounded to bfloat16"):
        jax.jit(lambda lr: sb.adamw(lr).init(w))(jnp.bfloat16(0.1))


@pytest.mark.parametrize("donate", [False, True])
def test_torch_compile_of_the_functional_step(small, donate):
    params, gradients = small
    counter = CompileCounterWithBackend("inductor")

    @torch.compile(fullgraph=True, backend=counter)
    def step(params, grads, state, lr):
        opt = sb.adamw(lr, overrides={"b": {"weight_decay": 0.0}}, **STOCHASTIC)
        return opt.step(params, grads, state, donate=donate)

    make = functools.partial(sb.adamw, overrides={"b": {"weight_decay": 0.0}}, **STOCHASTIC)
    ours = TORCH.put(params)
    state, expected = make().init(ours), make().init(params)
    for i, grads in enumerate(gradients):
        ours, state = step(ours, TORCH.put(grads), state, torch.tensor(0.1 * i))
        params, expected = make(0.1 * i).step(params, grads, expected)
        assert_same_bits((ours, state), (params, expected))
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("number", "dynamic", "graphs"), [(torch.tensor, None, 1), (float, True, 1), (float, None, 2)]
)
def test_torch_compile_of_an_optimizer_as_the_rate_and_betas_change(number, dynamic, graphs, full):
    """Dynamo takes a Python float for a constant until it has seen it change, once."""
    torch.manual_seed(0)
    weight, counter = torch.randn(5, 7).bfloat16(), CompileCounterWithBackend("inductor")
    params = [[torch.nn.Parameter(weight.clone()) for _ in range(2)] for _ in range(2)]
    compiled, plain = (samebits.torch.AdamW(p, **STOCHASTIC) for p in params)
    step = torch.compile(compiled.step, fullgraph=True, backend=counter, dynamic=dynamic)
    for i in range(100 if full else 15):
        params[0][0].grad = params[1][0].grad = torch.randn(5, 7).bfloat16()
        for opt in (compiled, plain):
            opt.param_groups[0].update(
                lr=number(0.01 / (i + 1)), betas=(number(0.9 - i / 500), 0.99)
            )
        step()
        plain.step()
    assert_same_bits(
        *[(p, opt.state[p[0]]) for p, opt in zip(params, (compiled, plain), strict=True)]
    )
    assert counter.frame_count == graphs


def test_torch_compile_copies_nothing():
    p = torch.nn.Parameter(torch.ones(123, 457, dtype=torch.bfloat16))
    p.grad = torch.ones_like(p)
    opt = samebits.torch.AdamW([p], **MASTER)
    _, (code,) = run_and_get_code(torch.compile(opt.step, fullgraph=True))
    assert "samebits.update" in code
    assert not [
        line for line in code.splitlines() if "empty_strided_cpu((123" in line or ".copy_" in line
    ]
    assert opt.applied == 1


def test_torch_compile_of_a_whole_training_step_with_a_scheduler():
    results = []
    for wrap in (torch.compile, lambda f: f):
        p = torch.nn.Parameter(torch.linspace(-1, 1, 9).bfloat16())
        opt = samebits.torch.AdamW([p], lr=torch.tensor(0.125))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)

        @wrap
        def step(p=p, opt=opt):
            (p * p).sum().backward()
            opt.step()
            opt.zero_grad()

        for _ in range(4):
            step()
            scheduler.step()
        results.append((p, opt.state[p]))
    assert_same_bits(*results)
