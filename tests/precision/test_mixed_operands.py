"""Under apply_policy, torch's functions take the two dtypes that they otherwise refuse."""

import contextlib
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

from samebits.torch import apply_policy, reproducible

from support import assert_same_bits, some

V, M, B = (4,), (4, 4), (2, 4, 4)
LABELS = torch.arange(4)


def wide(x):
    return torch.promote_types(x.dtype, torch.float32)


PRODUCTS = {
    "@": (lambda a, b: a @ b, B, M),
    "a method": (lambda a, b: a.mv(vec=b), M, V),
    "a list": (lambda *x: torch.linalg.multi_dot(x), M, M, V),
    "inner": (torch.inner, M, M),
    "addmm": (torch.addmm, V, M, M),
    "tensordot": (torch.tensordot, M, M),
    "einsum": (lambda *x: torch.einsum("...ij, jk", x), B, M),
    "einsum with no sum": (lambda *x: torch.einsum("...i,ij->...ij", *x), B, M),
    "einsum of length 1": (lambda *x: torch.einsum("ij,jk->ik", *x), (4, 1), M),
    "linear": (lambda x, w, b: functional.linear(x, weight=w, bias=b), M, M, V),
    "linear, strided": (lambda x, *rest: functional.linear(x.transpose(0, 1), *rest), B, M, V),
    "conv": (functional.conv1d, B, (4, 4, 2), V),
    "conv_transpose": (functional.conv_transpose1d, B, (4, 4, 2), V),
    "attention": (functional.scaled_dot_product_attention, B, B, B, M),
    "prelu": (functional.prelu, M, V),
}
OTHERS = {
    "einsum of three": (lambda *x: torch.einsum("bi,bij,bij->b", *x), (2, 4), B, B),
    "bilinear": (functional.bilinear, M, M, (4, 4, 4), V),
    "layer_norm": (lambda x, *rest: functional.layer_norm(x, V, *rest), M, V, V),
    "group_norm": (lambda x, *rest: functional.group_norm(x, 2, *rest), B, V, V),
    "batch_norm": (
        lambda x, w: functional.batch_norm(x, *[torch.ones(4, dtype=wide(x))] * 2, w, w),
        B,
        V,
    ),
    "cross_entropy": (lambda x, w: functional.cross_entropy(x, LABELS, w), M, V),
    "soft labels": (functional.cross_entropy, M, M, V),
    "nll_loss": (lambda x, w: functional.nll_loss(x, LABELS, w), M, V),
    "binary_cross_entropy": (functional.binary_cross_entropy, M, M, V),
    "inner with a scalar": (torch.inner, M, ()),
    "grid_sample": (
        lambda *x: functional.grid_sample(*x, align_corners=True),
        *[(1, 1, 4, 4), (1, 2, 2, 2)],
    ),
    "cdist": (torch.cdist, M, M),
}
CASES = PRODUCTS | OTHERS


class Calls(nn.Module):
    def forward(self, function):
        self.result = function()  # What it returned would be cast.


def under_policy(function, operands):
    layer = apply_policy(Calls(), "mixed_bfloat16")
    layer(lambda: function(*operands))
    return layer.result


def mixtures(shapes):
    torch.manual_seed(0)
    for kinds in itertools.product([torch.bfloat16, torch.float32], repeat=len(shapes)):
        if len(set(kinds)) > 1:
            yield [torch.rand(shape).to(kind) for shape, kind in zip(shapes, kinds, strict=True)]


STOCK = [(name, False) for name in CASES]
EVERY_WAY = some(itertools.product(CASES, [False, True]), [*STOCK, ("cross_entropy", True)])


@pytest.mark.parametrize("case", EVERY_WAY, ids=str)
def test_every_mixture_runs_and_one_that_torch_takes_keeps_its_bits(case):
    name, is_reproducible = case
    function, *shapes = CASES[name]
    for operands in mixtures(shapes):
        with reproducible() if is_reproducible else contextlib.nullcontext():
            actual, stock = under_policy(function, operands), None
            with contextlib.suppress(RuntimeError):
                stock = function(*operands)
        exact = function(*(x.double() for x in operands))
        torch.testing.assert_close(actual.double(), exact, rtol=0.02, atol=0.02)
        if stock is not None:
            assert_same_bits(actual, stock)
        elif operands[0].dtype != operands[1].dtype:
            half = name in PRODUCTS or (name.endswith("norm") and operands[0].itemsize == 2)
            assert actual.dtype == (torch.bfloat16 if half else torch.float32)


def test_autocast_and_subclasses_keep_their_own_rules():
    class Noting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is torch.mm:
                return args[0].dtype
            return super().__torch_function__(function, types, args, kwargs)

    x, w = torch.rand(M), torch.rand(M).bfloat16()
    assert under_policy(torch.mm, [x, w.as_subclass(Noting)]) == torch.float32
    with torch.autocast("cpu", torch.float16):
        assert_same_bits(under_policy(torch.mm, [x, w]), x @ w)


@pytest.mark.parametrize("name", some(CASES, ["einsum"]))
def test_the_same_when_compiled(name):
    function, *shapes = CASES[name]

    class Applies(nn.Module):
        def forward(self):
            return [function(*operands) for operands in every]

    every, layer = list(mixtures(shapes)), apply_policy(Applies(), "c=bf16,o=f32")
    torch._dynamo.reset()
    assert_same_bits(torch.compile(layer, fullgraph=True, backend="eager")(), layer())
