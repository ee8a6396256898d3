"""An operation that is repeated without its checks gives what its handler would."""

from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import samebits as sb
from samebits.arrays.torch import TORCH
from samebits.targets import dispatch
from samebits.targets.llvm.target import Llvm
from samebits.torch import reproducible
from samebits.torch.scope import repeats, tables

from support import assert_same_bits, flushing

UNARY = "neg relu sqrt rsqrt exp log sin cos sigmoid tanh"
CALLS = {
    **{name: lambda x, y, name=name: getattr(torch, name)(x) for name in UNARY.split()},
    "add": lambda x, y: torch.add(x, y, alpha=3),
    "sub": lambda x, y: y - x,
    "rsub": lambda x, y: 0.3 - x,
    "mul": lambda x, y: x * 0.3,
    "div": lambda x, y: x / 0.3,
    "pow": lambda x, y: x**2,
    "clamp": lambda x, y: x.clamp(y, y + 0.1),
    "_to_copy": lambda x, y: x.to(torch.int32),
    "silu": lambda x, y: F.silu(x),
    "gelu": lambda x, y: F.gelu(x, approximate="tanh"),
    "sum": lambda x, y: x.sum(1),
    "mean": lambda x, y: x.mean(-1, keepdim=True),
    "_softmax": lambda x, y: x.softmax(-1),
    "_log_softmax": lambda x, y: x.log_softmax(1),
    "mm": lambda x, y: x[1].mm(y[0]),
    "addmm": lambda x, y: torch.addmm(y[1, 0], x[0], y[0]),
    "bmm": lambda x, y: y.bmm(x),
    "matmul": lambda x, y: x @ y,
    "linear": lambda x, y: F.linear(x, y[0], y[1, 1]),
    "layer_norm": lambda x, y: F.layer_norm(x, [5], None, y[0, 0]),
    "rms_norm": lambda x, y: F.rms_norm(x, [5, 5], y[0]),
    "scaled_dot_product_attention": lambda x, y: F.scaled_dot_product_attention(
        x[None, :, :1], y[None], y[None] * 2, scale=0.3
    ),
}
LAYOUTS = {
    "packed": lambda x: x,
    "transposed": lambda x: x.mT,
    "apart": lambda x: x.repeat(1, 1, 2)[..., ::2],
    "repeated": lambda x: x[:1].expand(x.shape),
}


@pytest.fixture(autouse=True)
def _no_repeats_yet():
    repeats._known.clear()


def drawn(seed, dtype=torch.float32):
    return 0.1 + torch.rand(2, 3, 5, 5, generator=torch.Generator().manual_seed(seed)).to(dtype)


def afresh(function, *arguments):
    repeats._known.clear()
    return function(*arguments)


def test_every_operation_with_repeats_is_tried():
    assert CALLS.keys() == tables.BY_LAYOUT


@pytest.mark.parametrize("name", CALLS)
@reproducible()
def test_other_values_in_the_same_layouts(name):
    for dtype, layout in zip(
        [torch.bfloat16, *[torch.float32] * 4], ["packed", *LAYOUTS], strict=True
    ):
        first, second = ([*map(LAYOUTS[layout], drawn(seed, dtype))] for seed in (0, 1))
        for earlier in first, first[:1] * 2:
            afresh(CALLS[name], *earlier)
            found, expected = CALLS[name](*second), afresh(CALLS[name], *second)
            assert_same_bits(found, expected, layout)
            assert (found.stride(), found.dtype) == (expected.stride(), expected.dtype)


@pytest.mark.parametrize(
    "name", ["div", "pow", "mean", "addmm", "linear", "scaled_dot_product_attention"]
)
@reproducible()
def test_the_second_call_makes_no_checks(name):
    inputs = drawn(0), drawn(1)
    with mock.patch.object(dispatch, "bind", wraps=dispatch.bind) as bind:
        for x, y in inputs:
            CALLS[name](x, y)
            assert bind.call_count == 1


@reproducible()
def test_keywords_and_what_a_handler_does_after_its_call():
    x, y = drawn(0)
    by_tokens = x[None].transpose(1, 2).contiguous().transpose(1, 2)
    calls = [
        lambda: x.add(y, alpha=2),
        lambda: x.add(y, alpha=3),
        lambda: x.div(0.3, rounding_mode="trunc"),
        lambda: torch.addmm(y[0], x[0], y[1], beta=0.3, alpha=0.7),
        lambda: F.scaled_dot_product_attention(by_tokens, by_tokens, by_tokens),
    ]
    expected = list(map(afresh, calls))
    for call, wanted in zip(calls * 2, expected * 2, strict=True):
        assert_same_bits(found := call(), wanted)
        assert found.stride() == wanted.stride()


@reproducible()
def test_a_diverted_call_reaches_its_target():
    x, target = drawn(0)[0], Llvm(TORCH)
    x.exp()
    with dispatch.diverted(target), mock.patch.object(target, "prepare", wraps=target.prepare):
        x.exp()
        target.prepare.assert_called_once()


@reproducible()
def test_options_that_python_takes_for_equal():
    x, whole = drawn(0)[0], torch.arange(5)
    assert [(x / zero).sum().item() for zero in (0.0, -0.0)] == [torch.inf, -torch.inf]
    assert [(whole**two).dtype for two in (2, 2.0)] == [torch.int64, torch.float32]


@reproducible()
def test_the_default_dtype_is_followed():
    whole = torch.arange(2)
    assert (whole + -1.0039).dtype is torch.float32  # That is left to torch.
    torch.set_default_dtype(torch.bfloat16)
    try:  # Torch would round the number first, and get 0.
        assert (whole + -1.0039)[1] != 0
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@reproducible()
def test_a_repeat_hides_no_call_from_torch():
    x, y = drawn(0)
    expected = x @ y
    with forward_ad.dual_level():
        assert_same_bits(forward_ad.unpack_dual(forward_ad.make_dual(x, x) @ y).tangent, expected)
    with FlopCounterMode(display=False), dispatch.logged() as calls:
        assert_same_bits(x @ y, expected)
    assert len(calls) == 1
    with torch.autocast("cpu"):
        assert (x @ y).dtype is torch.bfloat16
    (grad,) = torch.autograd.grad(x.requires_grad_() @ y, x, y)
    assert_same_bits(grad, sb.matmul(y, y.mT))


@reproducible()
def test_a_repeat_makes_no_refusal_go_away():
    x = drawn(0)[0].clone()
    x.exp()
    with flushing(), pytest.raises(RuntimeError, match="set_flush_denormal"):
        x.exp()
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage freed"):
        x.exp()
