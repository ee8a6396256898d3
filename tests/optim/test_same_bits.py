"""Adam gives the same bits after every step: eager or compiled, in any library, on any machine."""

import functools
import itertools

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import samebits as sb
from samebits.arrays import dtypes
from samebits.targets.llvm.tables import CHUNK

from support import (
    HOSTS,
    MASTER,
    NATIVE,
    REFERENCE,
    SEVEN_BYTES,
    STOCHASTIC,
    STORAGES,
    STRICT,
    SWITCHES,
    Backend,
    as_dtype,
    assert_backends_agree,
    assert_same_bits,
    assert_trained,
    final,
    flushing,
    label,
    problem,
    some,
    threads,
    train,
    wild,
)

ALL_DTYPES = [*dtypes.FLOATS, *dtypes.COMPONENTS]


@pytest.mark.parametrize(
    "case", some(range(len(SWITCHES)), [0, 5, 10, 15]), ids=lambda i: label(SWITCHES[i])
)
def test_every_option(rng, case, full):
    """Over the cases, every storage and every dtype has its turn."""
    chosen = [dtypes.HALVES[case % 2], ALL_DTYPES[2 + case // 2 % 4]]
    params, gradients = problem(
        rng, {dtype: ((7, 19), dtype) for dtype in chosen}, 200 if full else 15
    )
    make = functools.partial(sb.adam, seed=case, **SWITCHES[case], **STORAGES[case % len(STORAGES)])
    assert_backends_agree(make, params, gradients, HOSTS)


@pytest.mark.parametrize("storage", some(STORAGES, [MASTER, STOCHASTIC, SEVEN_BYTES]), ids=label)
def test_every_size_from_0_to_200(rng, storage, full):
    leaves = {f"w{n}": ((n,), "bfloat16") for n in range(201)}
    params, gradients = problem(rng, leaves, 200 if full and storage == STOCHASTIC else 3)
    backends = [REFERENCE, NATIVE, Backend("torch", True)]
    assert_backends_agree(functools.partial(sb.adamw, **storage), params, gradients, backends)


@pytest.mark.parametrize(
    "storage", some([MASTER, STOCHASTIC, SEVEN_BYTES], [STOCHASTIC]), ids=label
)
def test_every_machine(rng, storage, each_machine):
    leaves = {f"{dtype}.{n}": ((n,), dtype) for dtype in ALL_DTYPES for n in (0, 1, 97)}
    params, gradients = problem(rng, leaves, 15)
    make = functools.partial(sb.adamw, amsgrad=True, **storage)
    assert_backends_agree(make, params, gradients, [REFERENCE, NATIVE])


def test_any_array_api_library(rng):
    leaves = {dtype: ((3, 11), dtype) for dtype in ("float32", "float64", "complex64")}
    assert_backends_agree(sb.adamw, *problem(rng, leaves, 4), [NATIVE, STRICT])


@pytest.mark.parametrize("backend", HOSTS, ids=str)
def test_hardware_flushing_changes_nothing(rng, backend, full):
    leaves = {"a": ((300,), "float32"), "b": ((300,), "bfloat16")}
    params, gradients = problem(rng, leaves, 200 if full else 30)
    runs = [train(sb.adamw(compiled=b.compiled), params, gradients, b) for b in (NATIVE, backend)]
    for expected in runs[0]:
        with flushing():
            actual = next(runs[1])
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_threads_change_nothing(rng, library, monkeypatch, full):
    leaves = {
        "a": ((2 * CHUNK + 37,), "bfloat16"),
        "b": ((3, CHUNK), "float32"),
        "c": ((5,), "float32"),
    }
    params, gradients = problem(rng, leaves, 8)
    opt = sb.adamw(weights="stochastic", moments="bfloat16")
    runs = {n: train(opt, params, gradients * 25, Backend(library, True)) for n in (1, 2, 3)}
    eager = train(sb.adamw(**{**STOCHASTIC, "compiled": False}), params, gradients, REFERENCE)
    for _ in range(200 if full else 24):
        results = []
        for count, run in runs.items():
            with threads(count, monkeypatch):
                results.append(next(run))
        for result in [*results[1:], *itertools.islice(eager, 1)]:
            assert_same_bits(result, results[0])


LAYOUTS = {
    "transposed": lambda x: np.asfortranarray(x),
    "reversed": lambda x: x[::-1, :, ::-1].copy()[::-1, :, ::-1],
    "every-other": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "misaligned": lambda x: np.ndarray(x.shape, x.dtype, bytearray(b"\0" + x.tobytes()), offset=1),
}


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("storage", [MASTER, STOCHASTIC], ids=["master", "stochastic"])
@pytest.mark.parametrize("layouts", list(itertools.product(LAYOUTS, [None, "transposed"])), ids=str)
def test_memory_layout_changes_nothing(rng, layouts, storage, donate):
    params, gradients = problem(
        rng, {"w": ((3, 5, 7), "bfloat16"), "z": ((2, 3, 4), "complex64")}, 3
    )
    opt = sb.adamw(**storage)
    expected = final(opt, params, gradients)
    params = {name: LAYOUTS[layouts[0]](x) for name, x in params.items()}
    state = opt.init(params)
    for grads in gradients:
        grads = {name: LAYOUTS.get(layouts[1], np.copy)(x) for name, x in grads.items()}
        params, state = opt.step(params, grads, state, donate=donate)
    assert_same_bits((params, state), expected)


@given(
    st.floats(0, 10),
    st.tuples(st.floats(0, 0.99999), st.floats(0, 0.99999)),
    st.floats(0, 1),
    st.sampled_from(dtypes.FLOATS),
    st.integers(0, 2**64 - 1),
    st.integers(0, 2**31 - 1),
)
@example(0.0, (0.0, 0.0), 0.0, "float16", 1, 0)
def test_any_hyperparameters_at_any_count(lr, betas, eps, dtype, seed, count):
    rng = np.random.default_rng(seed)
    params, grads = wild(rng, (45,), dtype), wild(rng, (45,), dtype)
    results = []
    for compiled in (False, True):
        opt = sb.adamw(lr, betas, eps, seed=seed, compiled=compiled, **STOCHASTIC)
        state = opt.init(params)._replace(counts=as_dtype(count, "int32"))
        results.append(opt.step(params, grads, state))
    assert_same_bits(*results, trained=False)
    # Without an eps, a gradient whose square is zero gives 0 / 0, and those may be most.
    has_divisor = (eps > 1e-30) | (abs(grads.astype(np.float64)) > 1e-15)
    assert_trained(results[1][0][has_divisor], results[1][1])
    assert results[0][1].counts == min(count + 1, 2**31 - 1)


@pytest.mark.full
def test_more_elements_than_an_int32_counts():
    """It needs 9 GB."""
    weight = np.ones(2**31 + 1, dtypes.NUMPY["bfloat16"])
    opt = sb.sgd(0.5, weights="stochastic", max_grad_norm=np.inf)
    _, state = opt.step(weight, weight.copy(), opt.init(weight), donate=True)
    assert state.grad_norm == pytest.approx(2**15.5, rel=1e-6)
    assert weight.view(np.int16).min() == weight.view(np.int16).max() == 0x3F00
