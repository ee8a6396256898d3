"""Each switch of `Numerics`, turned off, changes bits: so the bitwise suite can fail."""

import numpy as np
import pytest

import samebits as sb

from support import NATIVE, REFERENCE, Backend, as_dtype, assert_same_bits, final

SWITCHES = ["division_rounding", "pow_precision", "emulate_precision_casts"]


@sb.rule
def rounded_descent(weight, grad, moments, step, lr=0.1, divisor=0.7):
    return -lr * sb.ops.round_to(grad / divisor, "bfloat16"), {"mean": grad / divisor}


@pytest.fixture
def data(rng):
    weight, *gradients = as_dtype(rng.normal(size=(21, 500)), "float32")
    return weight, gradients


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_switch_lets_compiled_adamw_drift_a_little(data, switch):
    exact = final(sb.adamw(0.1), *data)
    loose = sb.Numerics(**{switch: False})
    found = final(sb.adamw(0.1, numerics=loose), *data)
    assert sb.digest(found) != sb.digest(exact)
    np.testing.assert_allclose(found[0], exact[0], atol=1e-4)
    assert_same_bits(final(sb.adamw(0.1, numerics=loose, compiled=False), *data, REFERENCE), exact)


@pytest.mark.parametrize("backend", [NATIVE, Backend("xla", True)], ids=str)
@pytest.mark.parametrize("switch", ["division_rounding", "emulate_precision_casts"])
def test_a_users_rule_keeps_its_casts_and_divisions_unless_told_otherwise(data, switch, backend):
    weight, (grad, *_) = data
    mean = grad / np.float32(0.7)
    expected = weight - np.float32(0.1) * as_dtype(as_dtype(mean, "bfloat16"), "float32"), mean

    def run(**switches):
        new, state = final(
            rounded_descent(numerics=sb.Numerics(**switches)), weight, [grad], backend
        )
        return new, state.buffers["mean"]

    assert_same_bits(run(), expected)
    assert sb.digest(run(**{switch: False})) != sb.digest(expected)


def test_a_switch_is_a_bool():
    with pytest.raises(TypeError, match="pow_precision must be True or False"):
        sb.Numerics(pow_precision=0)
