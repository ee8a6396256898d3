"""The eager and xla targets avoid what torch and XLA do differently on a GPU."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import samebits as sb
from samebits import ops
from samebits.arrays.torch import TORCH
from samebits.targets import dispatch
from samebits.targets.eager import Interpreter
from samebits.targets.target import describe
from samebits.targets.xla import exact, target
from samebits.targets.xla.guards import Guarded

from support import (
    REFERENCE,
    SEVEN_BYTES,
    Backend,
    Formula,
    any_bits,
    assert_backends_agree,
    assert_same_bits,
    edges,
    evaluate,
    problem,
)


def test_eager_gives_torch_no_operand_on_the_host(monkeypatch):
    """On CUDA, torch divides by such an operand by multiplying with its reciprocal."""
    calls, bind, divisions = [], dispatch.bind, []
    monkeypatch.setattr(dispatch, "bind", lambda *a: calls.append(a[:2]) or bind(*a))
    params, opt = [torch.ones(40, dtype=torch.bfloat16)], sb.adamw(max_grad_norm=1, **SEVEN_BYTES)
    opt.step(params, params, opt.init(params))
    sb.cross_entropy_and_grad(torch.ones(3, 40), [0, 1, 2], label_smoothing=0.1)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.overloadpacket in (torch.ops.aten.div, torch.ops.aten.reciprocal):
                divisions.append([isinstance(x, torch.Tensor) and x.is_meta for x in args])
            return op(*args, **kwargs or {})

    interpreter = Interpreter(TORCH, torch.device("meta"))
    for task, arrays in calls:
        program = task.build(describe(TORCH, arrays, task))
        given = {k: interpreter.number(torch.tensor(0.5), k[1]) for k in program.numbers}
        with Watch():
            interpreter.run(program, [x.to("meta") for x in arrays], given)
    assert len(divisions) > 5
    assert all(operands == [True, True] for operands in divisions)


def spoiled(function, ulps):
    """`function` with its normal results moved by some ulps, as a GPU's may be."""

    def guess(*operands):
        result = function(*operands)
        moved = (result.view(jnp.int32) + ulps).view(jnp.float32)
        return jnp.where(jnp.isfinite(result) & (abs(result) > 2.0**-120), moved, result)

    return guess


def flushed(x):
    return evaluate(lambda x: x, x, backend=REFERENCE)


ERRORS = range(-2, 3)


def test_quotients_are_corrected(rng):
    mantissas = rng.integers(2**23, 2**24, (2, 50_000)).astype(np.float32)
    mantissas[0, ::4] = np.nextafter(mantissas[1, ::4], np.float32(0))
    mantissas[0, 1::4] = mantissas[1, 1::4]
    at_the_edge = mantissas * np.float32([[2.0**-100], [2.0**26]])
    grid = np.meshgrid(edges("float32"), edges("float32"))
    a, b = (
        flushed(np.concatenate([any_bits(rng, 50_000, "float32"), pairs.ravel(), x, y]))
        for pairs, x, y in zip(grid, mantissas, at_the_edge, strict=True)
    )
    expected = evaluate(operator.truediv, a, b, backend=REFERENCE)
    divide = jax.jit(lambda a, b, ulps: exact.divide(a, b, spoiled(jnp.divide, ulps)))
    for ulps in ERRORS:
        assert_same_bits(divide(a, b, ulps), expected, f"{ulps} ulps off:")


def test_roots_are_corrected(rng, full):
    every = np.arange(0x3F800000, 0x40800000, 1 if full else 101, np.int32).view(np.float32)
    x = flushed(np.concatenate([any_bits(rng, 50_000, "float32"), edges("float32"), every]))
    expected = evaluate(ops.sqrt, x, backend=REFERENCE)
    sqrt = jax.jit(lambda x, ulps: exact.sqrt(x, spoiled(jnp.sqrt, ulps)))
    for ulps in ERRORS:
        assert_same_bits(sqrt(x, ulps), expected, f"{ulps} ulps off:")


def test_a_step_with_a_gpus_errors_keeps_its_bits(rng, monkeypatch):
    used = set()

    def corrected(function, native, *operands):
        used.add(function)
        return function(*operands, spoiled(native, 2))

    for name, native in (("divide", jnp.divide), ("sqrt", jnp.sqrt)):
        form = functools.partial(corrected, getattr(exact, name), native)
        monkeypatch.setattr(exact, f"portable_{name}", form)
    monkeypatch.setitem(target._INTERPRETERS, True, Guarded(True))
    make = functools.partial(sb.rmsprop, centered=True)
    leaves = {"corrected": ((301,), "float32")}
    assert_backends_agree(make, *problem(rng, leaves, 1), [REFERENCE, Backend("xla", True)])
    assert used == {exact.divide, exact.sqrt}


@pytest.mark.parametrize("function", [operator.truediv, lambda a, b: ops.sqrt(a)])
def test_the_correction_is_lowered_for_gpus_only(function):
    def text(platform):
        call = jax.jit(lambda *x: dispatch.run(Formula(function), list(x), compiled=True)[1])
        return jax.export.export(call, platforms=[platform])(*jnp.ones((2, 4))).mlir_module()

    assert "shift_left" in text("cuda")
    assert "shift_left" not in text("cpu")
