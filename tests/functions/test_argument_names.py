"""Torch's names for arguments."""

import inspect

import numpy as np
import pytest
import torch

import samebits as sb

from support import assert_same_bits

X = np.float32([[1, 2, 4], [3, 0, 1]]) / 8
WITH_AXIS = [
    name
    for name in sb.__all__
    if inspect.isfunction(f := getattr(sb, name)) and "axis" in inspect.signature(f).parameters
]


@pytest.mark.parametrize("name", WITH_AXIS)
def test_dim_is_axis(name):
    f, grad = getattr(sb, name), X[0] if "logsumexp" in name else X[::-1]
    arrays = [X, grad] if name.endswith("backward") else [X]
    assert_same_bits(f(*arrays, dim=0, compiled=False), f(*arrays, 0, compiled=False))
    with pytest.raises(TypeError, match="dim is another name for axis"):
        f(*arrays, axis=-1, dim=0)


@pytest.mark.parametrize("f", [sb.sum, sb.mean])
def test_keepdim_is_keepdims(f):
    assert f(X, dim=(0, 1), keepdim=True, compiled=False).shape == (1, 1)
    with pytest.raises(TypeError, match="keepdim is another name for keepdims"):
        f(X, keepdims=True, keepdim=False)


def test_under_torch_compile():
    def f(x):
        return sb.softmax(x), sb.softmax(x, dim=0), sb.sum(x, dim=0, keepdim=True)

    x = torch.tensor(X)
    assert_same_bits(torch.compile(f, fullgraph=True, backend="eager")(x), f(x))
