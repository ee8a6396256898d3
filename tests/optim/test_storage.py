"""What the storages keep of a weight."""

import numpy as np
import pytest

import samebits as sb
from samebits.arrays import dtypes
from samebits.optim.weights import WEIGHT_STORAGES

from support import HOSTS, any_bits, as_dtype, assert_same_bits, final, train, wild


@pytest.mark.parametrize("backend", HOSTS, ids=str)
@pytest.mark.parametrize("dtype", dtypes.HALVES)
def test_master_weights_are_those_of_a_float32_run(rng, dtype, backend):
    half = wild(rng, 2000, dtype)
    gradients = list(wild(rng, (200 if backend.compiled else 20, 2000), dtype))
    opt = sb.adamw(lr=0.01, compiled=backend.compiled)
    wide = train(sb.adamw(lr=0.01), as_dtype(half, "float32"), gradients)
    for (params, state), (expected, _) in zip(
        train(opt, half, gradients, backend), wide, strict=True
    ):
        assert_same_bits(opt.master_params(params, state), expected)


def test_master_holds_every_normal_float32_whose_bfloat16_is_finite():
    """Every upper and every lower half of the bits meets the edges of the other."""
    every = np.arange(1 << 16, dtype=np.uint32)
    uppers = np.uint32([0x0080, 0x3F7F, 0x3F80, 0x7F7E, 0x8080, 0xBFFF])[:, None]
    lowers = np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])[:, None]
    bits = np.concatenate([uppers << 16 | every, every << 16 | lowers]).ravel()
    magnitude = bits & 0x7FFFFFFF
    master = bits[(magnitude >= 0x00800000) & (magnitude < 0x7F7F8000)].view(np.float32)
    opt, params = sb.adam(), np.zeros(master.shape, dtypes.NUMPY["bfloat16"])
    params, state = opt.load_master_params(params, opt.init(params), master)
    assert_same_bits(opt.master_params(params, state), master)
    is_tie = master.view(np.uint32) & 0xFFFF == 0x8000
    assert_same_bits(params[~is_tie], as_dtype(master[~is_tie], "bfloat16"))
    assert (abs(as_dtype(params[is_tie], "float32")) > abs(master[is_tie])).all()


@pytest.mark.parametrize("dtype", dtypes.HALVES)
@pytest.mark.parametrize("weights", [name for name, s in WEIGHT_STORAGES.items() if s.slot])
def test_the_visible_weight_is_the_truth_whatever_the_remainder(rng, weights, dtype):
    visible = np.tile(np.arange(1 << 16, dtype=np.uint16), 8).view(dtypes.NUMPY[dtype])
    opt = sb.adam(weights=weights)
    state = opt.init(visible)
    slot = WEIGHT_STORAGES[weights].slot
    state.buffers[slot] = any_bits(rng, visible.size, dtypes.name_of(state.buffers[slot].dtype))
    master, wide = opt.master_params(visible, state), as_dtype(visible, "float32")
    finite = np.isfinite(wide)
    assert_same_bits(master[~finite], wide[~finite])
    layout = dtypes.FORMATS[dtype]
    half_ulp = np.maximum(abs(wide[finite]), 2.0**layout.min_exponent) / 2 ** (
        layout.fraction_bits + 1
    )
    assert (abs(master[finite] - wide[finite]) <= np.maximum(half_ulp, 2.0**-126)).all()


@pytest.mark.parametrize("dtype", dtypes.HALVES)
def test_init_seeds_the_remainders_from_a_master(rng, dtype):
    master = as_dtype(rng.normal(size=1000), "float32")
    opt, params = sb.adam(), as_dtype(master, dtype)
    assert_same_bits(opt.master_params(params, opt.init(params, master=master)), master)
    with pytest.raises(ValueError, match="'w' is not its master weight, rounded"):
        opt.init({"v": params, "w": params}, master={"v": master, "w": master * 1.5})


def test_a_tie_that_the_user_rounded_to_even_loses_one_float32_ulp():
    master = np.float32([1 + 2.0**-8, -1 - 2.0**-8])
    opt, params = sb.adam(), as_dtype(master, "bfloat16")
    kept = opt.master_params(params, opt.init(params, master=master))
    assert_same_bits(kept, np.nextafter(master, np.float32(0)))


@pytest.mark.parametrize("weights", WEIGHT_STORAGES)
def test_wide_weights_ignore_the_option(rng, weights):
    w = as_dtype(rng.normal(size=40), "float32")
    assert_same_bits(final(sb.adam(weights=weights), w, [w]), final(sb.adam(), w, [w]))
