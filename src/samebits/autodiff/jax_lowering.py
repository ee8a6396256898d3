"""Lowers the primitive: to a native call on each CPU device, and otherwise to XLA operations."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from samebits.arrays.library import Array
from samebits.autodiff.call import Call
from samebits.autodiff.operation import Operation
from samebits.autodiff.parts import Piece, pieces
from samebits.targets.kinds import Gather
from samebits.targets.program import Launch, Spec
from samebits.targets.views import Name
from samebits.targets.xla import devices, ffi, partitioning


def is_placed(call: Call) -> bool:
    """Whether a call is always lowered, even outside `jit`, to run natively on each CPU device."""
    return call.compiled and bool(call.trace.function.is_placed)


def run_whole(*operands: Any, call: Call) -> Sequence[Array]:
    """Run the call unsharded. JAX's rules may pass NumPy arrays or Python numbers as operands."""
    pairs = zip(operands, call.operands, strict=True)
    given = [x if shape is None else jnp.asarray(x) for x, shape in pairs]
    if isinstance(call.trace.function, Operation) and any(map(_symbols, given)):
        return _by_pieces(_over_symbols, *given, call=call)
    return call.run(given)


def lower_on_cpu(context: Any, *operands: Any, call: Call) -> Any:
    """The primitive's rule for a CPU."""
    function: Callable[..., Sequence[Array]] = run_whole
    is_spread = not (devices.is_one(context) or devices.is_export(context))
    if is_placed(call) and is_spread and ffi.works():
        call.trace.require_sound()
        if devices.is_mapped(context):
            function = _on_gathered
        else:
            context = devices.with_stand_ins(context)
            function = _on_parts
    return mlir.lower_fun(function, multiple_results=True)(context, *operands, call=call)


def lower_elsewhere(context: Any, *operands: Any, call: Call) -> Any:
    """The primitive's rule for an accelerator."""
    if is_placed(call) and not devices.is_export(context) and _has_chains(call):
        devices.warn_of_emulation()
    return mlir.lower_fun(run_whole, multiple_results=True)(context, *operands, call=call)


def _has_chains(call: Call) -> bool:
    pairs = zip(call.trace.operands, call.operands, strict=True)
    program = call.build([Spec(port.dtype, shape) for port, shape in pairs if shape is not None])
    return not all(isinstance(launch, Launch | Gather) for launch in program.launches)


def _by_pieces(run: Callable[..., Sequence[Array]], *operands: Any, call: Call) -> list[Array]:
    found: dict[int, Array] = {}
    for piece in pieces(call):
        results = run(piece, [operands[i] for i in piece.operands])
        found.update(zip(piece.results, results, strict=True))
    return [found[i] for i in range(len(found))]


def _on_gathered(*operands: Array, call: Call) -> Sequence[Array]:
    return partitioning.gathered(call.run, operands)


def _on_parts(*operands: Array, call: Call) -> Sequence[Array]:
    """The pieces take the same packed operands, so that XLA gathers each only once."""
    return _by_pieces(_over_devices, *map(partitioning.pack, operands), call=call)


def _over_devices(piece: Piece, operands: Sequence[partitioning.Packed]) -> Sequence[Array]:
    def part(counts: Mapping[Name, int], arrays: Sequence[Array]) -> Sequence[Array]:
        return piece.cut(lambda axis, length: length // counts.get(axis, 1)).run(arrays)

    trace = piece.call.trace
    label = repr((piece.call, trace.signature, trace.steps, trace.fingerprint, piece.results))
    return partitioning.partitioned(part, operands, piece.axes, label)


def _symbols(x: Any) -> list[int]:
    """The axes whose lengths are symbolic, under `jax.export`."""
    return [i for i, length in enumerate(jnp.shape(x)) if jax.export.is_symbolic_dim(length)]


def _over_symbols(piece: Piece, operands: Sequence[Array]) -> Sequence[Array]:
    """A program needs fixed lengths, so build it for length 1 and `vmap` each symbolic axis."""
    call, count, lengths = piece.call, len(operands), dict[Name, Any]()
    for port, x, axes in zip(call.trace.operands, operands, piece.axes, strict=False):
        for i in _symbols(x):
            if axes[i] is None or lengths.setdefault(axes[i], x.shape[i]) != x.shape[i]:
                raise TypeError(
                    f"{call.trace.function.title} cannot take the symbolic length "
                    f"{x.shape[i]} in {port.name}. Export with fixed lengths along all axes but "
                    "the batch, and along that too if a gradient is summed over it."
                )
    run = piece.cut(lambda axis, length: 1 if axis in lengths else length).run
    for name in lengths:
        places = [axes.index(name) if name in axes else None for axes in piece.axes]
        run = _mapped(run, places[:count], places[count:])
    return run(operands)


def _mapped(run: Any, ins: list[Any], outs: list[Any]) -> Any:
    """Map `run`, which takes length 1 along the axes `ins` and `outs`, over any length."""

    def one(*arrays: Array) -> list[Array]:
        pairs = zip(arrays, ins, strict=True)
        results = run([x if i is None else jnp.expand_dims(x, i) for x, i in pairs])
        return list(map(jnp.squeeze, results, outs))

    return lambda arrays: jax.vmap(one, tuple(ins), outs)(*arrays)
