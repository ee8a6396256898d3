"""The comparisons that the other tests share can fail."""

import functools

import numpy as np
import pytest

import samebits as sb

from support import NATIVE, REFERENCE, assert_backends_agree, assert_same_bits, final


@pytest.mark.parametrize(
    ("options", "message"),
    [({"max_grad_norm": 1.0}, "0% of the weights"), ({"skip_nonfinite": True}, "no step")],
)
def test_a_run_that_is_all_nan_or_skipped_proves_nothing(options, message):
    make, weight = functools.partial(sb.sgd, **options), np.ones(4, np.float32)
    gradients = [np.float32([1, 2, 3, np.nan])]
    with pytest.raises(AssertionError, match=message):
        assert_backends_agree(make, weight, gradients, [REFERENCE, NATIVE])
    with pytest.raises(AssertionError, match=message):
        assert_same_bits(*[final(make(), weight, gradients)] * 2)
