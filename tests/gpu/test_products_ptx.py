"""What products compile to: fused multiply-adds, and nothing that rounds in a way of its own."""

import functools
import re

import pytest
import torch

import samebits as sb
from samebits.targets.triton.assembly import CAPABILITIES, assemble, launches_of

from support import some

pytestmark = pytest.mark.usefixtures("own_cache")

FORBIDDEN = r"mma|tcgen05|tf32|\.ftz|\.approx|^(add|sub|mul)\.f(32|64)"
TENSOR_CORES = r"^(@\S+ )?\w*MMA\b"  # `HFMA2.MMA` only sets a register.


def linear(m, k, n, dtype):
    x, weight = torch.empty(m, k, dtype=dtype), torch.empty(n, k, dtype=dtype)
    return sb.linear(x, weight, weight[:, 0])


def with_gradients(f, *shapes):
    y, pullback = sb.vjp(f, *map(torch.zeros, shapes))
    return pullback(y)


CALLS = {
    "small": functools.partial(linear, 24, 40, 24, torch.bfloat16),
    "float64": functools.partial(linear, 16, 32, 16, torch.float64),
    "large": functools.partial(linear, 4096, 768, 2304, torch.float32),
    "medium": functools.partial(linear, 1024, 768, 1024, torch.float16),
    "row": functools.partial(linear, 1, 768, 768, torch.bfloat16),
    "rows": functools.partial(linear, 16, 768, 768, torch.float32),
    "batches": lambda: sb.matmul(torch.empty(9999, 4, 4), torch.empty(9999, 4, 4)),
    "attention": lambda: with_gradients(sb.attention, *[(8, 256, 64)] * 3),
    "conv": lambda: with_gradients(sb.conv, (8, 32, 30, 30), (64, 32, 3, 3)),
}


def products(name):
    return [x for x in dict.fromkeys(launches_of(CALLS[name])) if x.name == "product"]


def faults(assembly):
    found = {op for op in assembly.ptx if re.search(FORBIDDEN, op)}
    return found | {text for _, text in assembly.machine if re.search(TENSOR_CORES, text)}


@pytest.mark.parametrize(
    "kind",
    some([(x, c) for x in CALLS for c in CAPABILITIES], [("small", 90)]),
    ids=str,
)
def test_a_chain_is_fused_multiply_adds(kind):
    name, capability = kind
    assemblies = [assemble(source, capability) for source in products(name)]
    for assembly in assemblies:
        assert not faults(assembly)
        assert assembly.shared <= 99 * 1024
    assert any(op.startswith("fma.rn.f") for op in assemblies[-1].ptx)


@pytest.mark.full
def test_tensor_cores_would_show():
    (source,) = products("small")
    assert faults(assemble(source._replace(text=source.text.replace("ieee", "tf32")), 90))


@pytest.mark.full
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_an_embedding_has_no_atomics(capability):
    f = functools.partial(sb.embedding, indices=torch.zeros(99, dtype=torch.int64))
    for source in launches_of(lambda: with_gradients(f, (9, 128))):
        assembly = assemble(source, capability)
        assert not faults(assembly)
        assert not [op for op in assembly.ptx if re.match(r"(atom|red)\.", op)]
