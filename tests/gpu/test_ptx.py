"""What the kernels compile to. The interpreter never fuses or approximates, so it cannot tell."""

import itertools
import re

import pytest
import torch
import triton

import samebits as sb
from samebits.cli.cases import cases
from samebits.targets.triton.assembly import CAPABILITIES, assemble, launches_of

from support import (
    EVERY_MOMENT,
    MASTER,
    RULES,
    SEVEN_BYTES,
    STOCHASTIC,
    STORAGES,
    Backend,
    label,
    some,
)

pytestmark = pytest.mark.usefixtures("own_cache")

SHORTCUTS = {
    "fma": r"^(fma|mad)\..*f(32|64)",
    "approximation": r"\.(approx|full)\.",
    "ftz": r"\.ftz\.",
    "fusable": r"^(add|sub|mul)\.f(32|64)",  # Without `.rn`, the assembler may fuse them.
    "packed product": r"^mul\..*f32x2",  # ptxas 12.9 fuses these in spite of `.rn`.
}


def shortcuts(assembly):
    assert "ret" in {op.partition(".")[0] for op in assembly.ptx}
    return {name for name, x in SHORTCUTS.items() if any(re.search(x, op) for op in assembly.ptx)}


def step(opt, dtype=torch.bfloat16, *, donate=True, leaves=2):
    params, grads = ([torch.zeros(8, dtype=dtype) for _ in range(leaves)] for _ in range(2))
    state = opt.init(params)
    return launches_of(lambda: opt.step(params, grads, state, donate=donate))


def assert_exact(sources, capability):
    assert sources
    for source in sources:
        assembly = assemble(source, capability)
        assert not assembly.fused, source.name
        assert not shortcuts(assembly), source.name


def check(sources, capability, *, vectors=True):
    assert_exact(sources, capability)
    for source in sources:
        assembly = assemble(source, capability)
        # From sm_100 on, ptxas may spill a few words to save registers.
        assert assembly.spilled <= (32 if capability >= 100 else 0), source.name
        assert assembly.shared <= 99 * 1024  # What the smallest of these GPUs gives a program.
        if vectors and source.name in ("elements", "rows"):
            assert any(re.search(r"LDG\S*\.128", text) for _, text in assembly.machine), source.name


@pytest.mark.parametrize(
    ("capability", "storage"),
    [pytest.param(80, SEVEN_BYTES, marks=pytest.mark.full), (90, MASTER), (100, STOCHASTIC)],
)
def test_adamw_is_exact_vectorised_and_in_registers(capability, storage):
    update = step(sb.adamw(**storage))[-1]
    check([update], capability)
    assembly = assemble(update, capability)
    assert {"div.rn.f32", "sqrt.rn.f32"} <= set(assembly.ptx)
    assert any(re.search(r"STG\S*\.128", text) for text in assembly.vector_loop())


@pytest.mark.full
def test_every_launch_of_a_clipped_step():
    opt = sb.sgd(sb.schedules.cosine(0.1, 9, 0.0), max_grad_norm=1.0, loss_scale=8.0)
    check(step(opt, torch.float16, donate=False), 120)


@pytest.mark.parametrize(
    ("capability", "shape", "axis"),
    [pytest.param(80, (8, 128), 1, marks=pytest.mark.full), (90, (2, 9000), 1), (100, (40, 64), 0)],
)
def test_softmax(capability, shape, axis):
    x = torch.zeros(shape, dtype=torch.bfloat16)
    check(launches_of(lambda: sb.softmax(x, axis)), capability)


def test_float64():
    check(step(sb.adagrad(), torch.float64, leaves=1)[-1:], 90)


def test_rows_that_are_not_aligned_get_no_vectors():
    for x in (torch.zeros(65)[1:].view(4, 16), torch.zeros(4, 15)):
        (source,) = launches_of(lambda x=x: sb.softmax_backward(x, x))
        assert not [op for op in assemble(source, 90).ptx if re.match(r"(ld|st)\.global\.v", op)]


@pytest.mark.parametrize(
    ("switch", "found"),
    [("division_rounding", {"approximation"}), ("emulate_precision_casts", {"fma"})],
)
def test_a_switch_that_is_off_shows(switch, found):
    update = step(sb.adamw(numerics=sb.Numerics(**{switch: False})), torch.float32)[-1]
    assembly = assemble(update, 100)
    assert shortcuts(assembly) - {"packed product"} == found
    assert bool(assembly.fused) == ("fma" in found)


def test_an_approximate_root_would_show():
    update = step(sb.adagrad(), torch.float32)[-1]
    perturbed = update._replace(text=update.text.replace("tl.sqrt_rn", "tl.sqrt"))
    assert "approximation" in shortcuts(assemble(perturbed, 90))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_an_assembler_that_fuses_would_show(dtype, monkeypatch):
    (source,) = launches_of(lambda: sb.softmax(torch.zeros(4, 8, dtype=dtype)))
    real, fusion = triton.compile, {"enable_fp_fusion": True}
    monkeypatch.setattr(
        triton, "compile", lambda *a, options, **k: real(*a, options=options | fusion, **k)
    )
    assert assemble.__wrapped__(source, 90).fused


@pytest.mark.parametrize(
    "kind",
    some(
        itertools.product(cases(), CAPABILITIES),
        [("mean", 120)],
    ),
    ids=str,
)
def test_every_kind_of_kernel(kind):
    """The cases of `samebits check` reach every formula. Products have their own tests."""
    name, capability = kind
    case = cases()[name]
    inputs = Backend("torch", True).put(case.inputs)
    if sources := [
        x for x in launches_of(lambda: case.function(inputs, True)) if x.name != "product"
    ]:
        assert_exact(sources, capability)
    else:
        assert name.startswith(("matmul", "linear", "conv"))


@pytest.mark.full
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_a_norms_gradients_and_a_long_sum(dtype):
    x = torch.zeros(600, 768, dtype=dtype)
    assert_exact(launches_of(lambda: sb.vjp(sb.layer_norm, x, x[0], x[0])[1](x)), 90)
    assert_exact(launches_of(lambda: sb.sum(x)), 80)


@pytest.mark.full
@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize("storage", STORAGES, ids=label)
def test_every_storage(storage, capability):
    check(step(sb.adamw(**storage))[-1:], capability)


@pytest.mark.full
@pytest.mark.parametrize(("rule", "capability"), list(zip(RULES, itertools.cycle(CAPABILITIES))))
def test_every_rule(rule, capability):
    options = EVERY_MOMENT.get(rule, {}) | {"accumulate": 2, "max_grad_norm": 1.0}
    check(step(RULES[rule](**options), torch.float16, donate=False), capability)


@pytest.mark.full
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("classes", "capability"), [(1, 80), (1000, 100), (8192, 80), (50_257, 90), (151_936, 100)]
)
def test_the_largest_kernels_over_rows(classes, capability, dtype):
    x, labels = torch.zeros(8, classes, dtype=dtype), torch.zeros(8, dtype=torch.int64)

    def calls():
        sb.cross_entropy_and_grad(x, labels, label_smoothing=0.1, z_loss=0.1)
        sb.log_softmax(x, mask=x[0] == 0, length=labels, temperature=2.0)
        sb.log_softmax_backward(x, x)

    check(launches_of(calls), capability, vectors=False)
