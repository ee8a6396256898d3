"""Tests that take `gpu` run in Triton's interpreter, and on a real GPU as well if there is one."""

import contextlib
from typing import NamedTuple

import optree
import pytest
import torch

from samebits.targets.triton import target
from samebits.targets.triton.interpreter import interpreted

from support import Backend


class Gpu(NamedTuple):
    device: str
    compiled: bool = True

    def put(self, tree):
        return optree.tree_map(lambda x: x.to(self.device), Backend("torch", True).put(tree))


@pytest.fixture(params=["interpreter", *["cuda"] * torch.cuda.is_available()])
def gpu(request, monkeypatch):
    """A backend for the triton target. The test fails if no call reaches that."""
    calls, inspect = [], target.Triton.inspect
    monkeypatch.setattr(target.Triton, "inspect", lambda *a: calls.append(1) or inspect(*a))
    is_real = request.param == "cuda"
    with contextlib.nullcontext() if is_real else interpreted():
        yield Gpu("cuda" if is_real else "cpu")
    assert calls


@pytest.fixture(scope="module")
def own_cache(tmp_path_factory):
    """Triton compiles anew, and leaves nothing in the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield
