import numpy as np
import pytest
import torch

import samebits as sb

from support import BACKENDS, BF16

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
def test_library_layout_and_container_do_not_count(backend):
    tree = {"a": [X, np.array(3, np.int32)], "b": None}
    flat = {"a.1": np.int32(3), "a.0": np.asfortranarray(X)}
    assert sb.digest(backend.put(tree)) == sb.digest(flat)


def test_names_dtypes_shapes_and_bits_count():
    negative_zero = np.where(X == 0, np.float32(-0.0), X)
    variants = [
        {"a": X},
        {"b": X},
        {"a": X.view(np.int32)},
        {"a": X.reshape(3, 2)},
        {"a": negative_zero},
    ]
    assert len({sb.digest(tree) for tree in variants}) == len(variants)


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32, np.complex128])
def test_all_nans_are_alike_and_unlike_infinity(dtype):
    nan = np.array([np.nan], dtype)
    assert sb.digest(nan) == sb.digest((-nan.real).astype(dtype))
    assert sb.digest(nan) != sb.digest(np.array([np.inf], dtype))


def test_a_leaf_must_be_an_array():
    with pytest.raises(TypeError, match="'a' is a str, not an array"):
        sb.digest({"a": "text"})
    with pytest.raises(TypeError, match=r"For a torch model, pass its state_dict\(\)"):
        sb.digest(torch.nn.Linear(1, 1))
