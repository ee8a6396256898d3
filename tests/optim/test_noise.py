"""Stochastic rounding is unbiased, and its noise is independent in every direction."""

import hashlib

import numpy as np
import pytest
from scipy import stats

import samebits as sb
from samebits.graph.noise import noise

from support import BF16, as_dtype, evaluate

SIZE = 1 << 18
LEVEL = 1e-4  # The tests are seeded; this is the chance that an ideal hash would fail one.


def stream(seed=0, leaf=0, step=1, buffer="weight"):
    def formula(index, seed, leaf, step):
        return noise(seed, leaf, step, buffer, index)

    scalars = (
        np.int32([seed & 0xFFFF, seed >> 32]),
        np.array(leaf, np.int32),
        np.array(step, np.int32),
    )
    return evaluate(formula, np.arange(SIZE, dtype=np.int32), *scalars)


def assert_independent(a, b):
    """Each nibble of one against the same nibble of the other, jointly uniform."""
    for shift in (0, 4, 8, 12):
        cells = (a >> shift & 15) * 16 + (b >> shift & 15)
        assert LEVEL < stats.chisquare(np.bincount(cells, minlength=256)).pvalue < 1 - LEVEL


def test_noise_is_uniform():
    assert LEVEL < stats.chisquare(np.bincount(stream(), minlength=1 << 16)).pvalue < 1 - LEVEL


@pytest.mark.parametrize(
    "other",
    [
        {"step": 2},
        {"step": 1 + 2**24},
        {"leaf": 1},
        {"buffer": "exp_avg"},
        {"seed": 1},
        {"seed": 2**32},
    ],
    ids=str,
)
def test_streams_are_independent(other):
    a, b = stream(), stream(**other)
    assert_independent(a, b)
    # Nor is one a shifted copy of the other.
    spectra = [np.fft.rfft((x - x.mean()) / x.std()) for x in (a, b)]
    assert np.abs(np.fft.irfft(spectra[0] * spectra[1].conj())).max() < 6 * SIZE**0.5


@pytest.mark.parametrize("lag", [1, 2, 3, 32, 768, 1 << 16])
def test_elements_are_independent(lag):
    x = stream()
    assert_independent(x[:-lag], x[lag:])


def test_one_element_is_independent_over_steps():
    def formula(step, seed):
        return noise(seed, step * 0, step, "weight", step * 0)

    x = evaluate(formula, np.arange(SIZE, dtype=np.int32), np.int32([0, 0]))
    assert_independent(x[::2], x[1::2])


@sb.rule
def nudge(weight, grad, moments, step, lr=1.0):
    return lr * grad, {"a": weight + lr * grad, "b": weight + lr * grad}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("share", [0.01, 0.3, 0.5, 0.9])
def test_a_step_rounds_up_as_often_as_it_should(dtype, share):
    ulp = 2.0 ** (-7 if dtype == "bfloat16" else -10)
    opt, params = nudge(weights="stochastic"), as_dtype(np.ones(SIZE), dtype)
    params, _ = opt.step(params, np.full(SIZE, share * ulp, np.float32), opt.init(params))
    assert set(params.tolist()) == {1, 1 + ulp}
    assert stats.binomtest(int((params > 1).sum()), SIZE, share).pvalue > LEVEL


def test_an_optimizer_rounds_independently_between_steps_tensors_buffers_and_seeds():
    params = {"x": np.ones(SIZE, BF16), "y": np.ones(SIZE, BF16)}
    grads = dict.fromkeys(params, np.full(SIZE, 2.0**-8, np.float32))
    coins = []
    for seed in (0, 1):
        opt = nudge(weights="stochastic", moments="bfloat16", seed=seed)
        state = opt.init(params)
        for _ in range(2):
            new, state = opt.step(params, grads, state)
            coins += [tree[name] > 1 for tree in (new, *state.buffers.values()) for name in params]
    assert len(coins) == 24
    assert np.abs(np.corrcoef(coins) - np.eye(24)).max() < 5 / SIZE**0.5


def test_identity_is_the_hash_of_the_dotted_path():
    state = sb.adam().init({"block": [{"w": np.zeros(1)}]})
    expected = hashlib.sha256(b"block.0.w").digest()[:4]
    assert state.identities["block"][0]["w"].astype("<i4").tobytes() == expected
