"""The storages that keep less than a float32, and the moves between all of them."""

import itertools

import jax
import numpy as np
import pytest

import samebits as sb
from samebits.arrays import dtypes, trees

from support import (
    HOSTS,
    MASTER,
    SEVEN_BYTES,
    STOCHASTIC,
    STORAGES,
    Backend,
    as_dtype,
    assert_same_bits,
    final,
    label,
    problem,
    sharding,
    some,
    train,
    ulps,
)

KAHAN = {"weights": "kahan", "moments": "bfloat16"}


@pytest.mark.parametrize(
    ("storage", "size"), [(MASTER, 14), (KAHAN, 10), (STOCHASTIC, 8), (SEVEN_BYTES, 7.0625)]
)
def test_bytes_a_parameter(storage, size):
    weight = np.zeros((1000, 1001), dtypes.NUMPY["bfloat16"])
    arrays = trees.flatten((weight, weight, sb.adamw(**storage).init(weight)))[0]
    assert sum(x.nbytes for x in arrays) / weight.size == pytest.approx(size, abs=1e-3)


def stored(weights, dtype, master):
    opt, params = sb.sgd(weights=weights), np.zeros(master.shape, dtypes.NUMPY[dtype])
    params, state = opt.load_master_params(params, opt.init(params), master)
    return opt, params, state


@pytest.mark.parametrize("dtype", dtypes.HALVES)
@pytest.mark.parametrize("weights", ["kahan", "master24"])
def test_eight_more_bits_which_a_step_of_zero_keeps(rng, weights, dtype):
    low, high = (-32, 15) if dtype == "float16" else (-100, 127)
    master = np.ldexp(rng.uniform(-1.99, 1.99, 1 << 20), rng.integers(low, high + 1, 1 << 20))
    opt, params, state = stored(weights, dtype, master.astype(np.float32))
    kept = opt.master_params(params, state)
    assert ulps(kept, master, dtype).max() < 1.01 / 256
    assert ulps(params, master, dtype).max() <= 0.5 + 1 / 256
    after = opt.step(params, np.zeros_like(params), state)
    assert (after[0] == params).all()
    assert (opt.master_params(*after) == kept).all()


@pytest.mark.parametrize("dtype", dtypes.HALVES)
@pytest.mark.parametrize("weights", ["kahan", "master24"])
def test_what_is_not_finite_stays_so(weights, dtype):
    master = np.float32([np.inf, -np.inf, np.nan, 3.4e38, -0.0])
    opt, params, state = stored(weights, dtype, master)
    assert_same_bits(params, as_dtype(master, dtype))
    assert_same_bits(opt.master_params(params, state), as_dtype(params, "float32"))


@pytest.mark.parametrize(("dtype", "start"), [("bfloat16", 1), ("float16", 1), ("float16", 2**-14)])
def test_master24_follows_steps_below_its_last_place(dtype, start):
    weight, opt = as_dtype(np.full(4096, start), dtype), sb.sgd(1.0, weights="master24")
    grad = np.full(4096, start * 2.0 ** (-11 - dtypes.FORMATS[dtype].fraction_bits), np.float32)
    moved = start - opt.master_params(*final(opt, weight, [grad] * 2000)).astype(float)
    assert moved.mean() == pytest.approx(2000 * float(grad[0]), rel=0.01)


@sb.rule(squares="square")
def keep(weight, grad, moments, step, lr=0.0):
    return 0.0, {"signed": grad, "square": abs(grad)}


def through_int8(x):
    params = np.zeros(x.shape, np.float32)
    _, state = keep().convert(*final(keep(moments="int8"), params, [x.astype(np.float32)]))
    return state.buffers["signed"], state.buffers["square"]


def test_int8_moments_are_close_and_unbiased_over_their_whole_range(rng):
    block = np.ldexp(rng.uniform(1, 2, 32), -np.arange(32)) * rng.choice([-1, 1], 32)
    signed, square = through_int8(np.tile(block, (20_000, 1)))
    assert abs(signed[:, :3] / block[:3] - 1).max() <= 1 / 16
    assert abs(square[:, :7] / abs(block[:7]) - 1).max() <= 1 / 16
    assert abs(square / abs(block) - 1).max() <= 1 / 4
    np.testing.assert_allclose(signed.mean(0, float)[:20], block[:20], rtol=4e-3)
    np.testing.assert_allclose(square.mean(0, float), abs(block), rtol=4e-3)


def test_int8_moments_at_every_exponent(rng):
    x = np.ldexp(rng.uniform(1, 1.8, (213, 32)), np.arange(-85, 128)[:, None]) / 2 ** rng.integers(
        0, 3, 32
    )
    for moment in through_int8(x):
        assert abs(moment / x - 1).max() <= 1 / 16


@pytest.mark.parametrize("top", [1e-30, 1.0, 1e38])
def test_an_int8_square_never_collapses_and_zero_stays_zero(top):
    signed, square = through_int8(np.array([top, 2e-38, 0, -top] * 8))
    assert (signed[2], square[2]) == (0, 0)
    assert signed[3] < 0
    assert top < 1e-20 or square[1] >= top * 2.0**-41


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_what_is_not_finite_spoils_its_block_loudly(bad):
    for moment in through_int8(np.array([bad] + [1.0] * 39)):
        assert_same_bits(moment, np.float32([np.nan] * 32 + [1] * 8))


@pytest.mark.parametrize("kind", ["sparse", "outlier"])
def test_int8_moments_follow_float32_on_awkward_gradients(rng, kind):
    shape, steps = (64, 24), 1500  # Blocks straddle the rows.
    gradients = rng.normal(0.3, 1, (steps, *shape))
    if kind == "sparse":
        gradients *= rng.random((steps, 64, 1)) < np.geomspace(1, 2e-3, 64)[:, None]
    else:
        gradients.reshape(steps, -1)[:, ::32] *= 1e4
    paths = []
    for moments in ("float32", "int8"):
        run = train(
            sb.adam(moments=moments), np.zeros(shape, np.float32), gradients.astype(np.float32)
        )
        paths.append(np.array([weight.copy() for weight, _ in run]))
    wide, narrow = (abs(np.diff(path, axis=0)).max() for path in paths)
    assert narrow < 1.5 * wide
    error = np.linalg.norm(paths[1][-1] - paths[0][-1]) / np.linalg.norm(paths[0][-1])
    assert error < 0.15


@pytest.mark.parametrize("explicit", some([False, True], [True]))
def test_a_sharding_that_splits_blocks_changes_nothing(rng, explicit):
    params, (grads,) = problem(rng, {"a": ((4, 12), "bfloat16"), "b": ((4, 32), "bfloat16")}, 1)
    opt = sb.adamw(**SEVEN_BYTES)
    weights, sharded = jax.device_put((params, grads), sharding(None, "x", explicit=explicit))
    with jax.set_mesh(sharding(explicit=explicit).mesh):
        actual = jax.jit(opt.step)(weights, sharded, opt.init(weights))
    assert_same_bits(actual, final(opt, params, [grads]))
    assert actual[0]["b"].sharding.is_equivalent_to(weights["b"].sharding, 2)


@pytest.mark.parametrize(
    "case",
    some(
        itertools.permutations([MASTER, KAHAN, SEVEN_BYTES], 2),
        [(MASTER, KAHAN), (KAHAN, SEVEN_BYTES), (SEVEN_BYTES, MASTER)],
    ),
    ids=lambda case: "-to-".join(map(label, case)),
)
def test_convert(rng, case):
    source, target = case
    params = {d: as_dtype(rng.normal(size=(8, 40)), d) for d in ("bfloat16", "float16", "float32")}
    gradients = [{name: rng.permutation(x) for name, x in params.items()} for _ in range(5)]
    old, new, wide = (sb.adamw(**storage) for storage in (source, target, MASTER))
    before = final(old, params, gradients)
    after = new.convert(*before)
    for backend in [HOSTS[0], HOSTS[3], Backend("jax", True)]:
        opt = sb.adamw(**target, compiled=backend.compiled)
        assert_same_bits(opt.convert(*backend.put(before)), after)
    assert jax.tree.structure(after[1]) == jax.tree.structure(new.init(params))
    assert new.step(after[0], gradients[0], after[1])[1].step == 6

    masters = old.master_params(*before), new.master_params(*after)
    moments = [wide.convert(*pair)[1].buffers["exp_avg_sq"] for pair in (before, after)]
    for name in params:
        assert ulps(masters[1][name], masters[0][name], name).max() <= 1 / 128
        np.testing.assert_allclose(moments[1][name], moments[0][name], rtol=0.25)


@pytest.mark.parametrize("storage", STORAGES[1::4], ids=label)
def test_converting_to_the_same_storage_changes_nothing(rng, storage):
    opt = sb.adamw(**storage)
    before = final(opt, *problem(rng, {"w": ((40,), "bfloat16")}, 2))
    assert_same_bits(opt.convert(*before), before)


def test_convert_refuses_another_rule_and_an_open_window():
    weight = as_dtype([1, 2], "bfloat16")
    with pytest.raises(ValueError, match="no moment 'exp_avg'"):
        sb.adam().convert(weight, sb.adagrad().init(weight))
    with pytest.raises(ValueError, match="being accumulated"):
        sb.adam(**KAHAN, accumulate=2).convert(*final(sb.adam(accumulate=2), weight, [weight]))
