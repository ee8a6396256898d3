"""Runs programs on JAX arrays: as one native call where that can go, else as guarded operations."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from samebits.arrays import dtypes
from samebits.arrays.jax import JAX, most_explicit
from samebits.arrays.library import Array
from samebits.targets.eager import Interpreter
from samebits.targets.kinds import Product
from samebits.targets.program import Program
from samebits.targets.target import Arguments, Executable, Target, Task
from samebits.targets.xla import devices, ffi
from samebits.targets.xla.gathering import Gathering
from samebits.targets.xla.guards import Guarded, Smooth

_INTERPRETERS = {compiled: Guarded(compiled) for compiled in (False, True)}
_SMOOTH, _GATHERING = Smooth(), Gathering()


class Xla(Target):
    """JAX, on any device and under any of its transformations.

    A program's operands are its arrays, then one vector for its numbers of each dtype.
    """

    def __init__(self, compiled: bool) -> None:
        super().__init__(JAX)
        self._compiled = compiled

    def prepare(
        self, program: Program, arguments: Arguments, task: Task, *, in_place: bool
    ) -> Executable:
        exact = functools.partial(_interpret, _INTERPRETERS[False], program)
        function = _differentiable(
            functools.partial(_bind, program) if self._compiled else exact, program
        )
        if self._compiled:
            function.__name__ = type(task).__name__.lower()
            function = jax.jit(function, donate_argnums=program.written if in_place else ())

        def execute(arguments: Arguments, numbers: Sequence[Any]) -> Sequence[Array]:
            vectors = [
                _vector([numbers[i] for i in p], dtype) for dtype, p in program.picks.items() if p
            ]
            if program.scratches:
                return _placed_freely(function, program, *arguments.arrays, *vectors)
            return function(*arguments.arrays, *vectors)  # type: ignore[no-any-return]

        return execute


def _placed_freely(function: Any, program: Program, *operands: Array) -> Sequence[Array]:
    """Call `function`. On an explicit mesh, XLA chooses the shardings of its temporaries.

    Each result is sharded as the argument that `program.results` names for it.
    """
    layouts = [jax.typeof(x).sharding for x in operands[: program.arity]]
    mesh = most_explicit(layout.mesh for layout in layouts)
    if not mesh.explicit_axes:
        return function(*operands)  # type: ignore[no-any-return]
    specs = [layouts[like].spec for like in program.results.values()]
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, out_sharding=specs)(*operands)  # type: ignore[no-any-return]


def _vector(numbers: list[Any], dtype: str) -> Array:
    if any(isinstance(number, jax.Array) for number in numbers):
        with JAX.computing():
            return jnp.stack([_INTERPRETERS[False].number(number, dtype) for number in numbers])
    return np.array(numbers, dtypes.NUMPY[dtype])


@JAX.computing()
def _interpret(interpreter: Interpreter, program: Program, *operands: Array) -> list[Array]:
    if interpreter is not _SMOOTH:  # XLA must not learn what an operand was computed from.
        operands = _behind_barriers(operands)
    vectors = iter(operands[program.arity :])
    numbers: dict[tuple[int, str], Array] = {}
    for dtype, positions in program.picks.items():
        if positions:
            numbers |= dict(zip([(p, dtype) for p in positions], next(vectors), strict=True))
    return interpreter.run(program.with_all_items(), operands[: program.arity], numbers)


def _behind_barriers(operands: Sequence[Array]) -> tuple[Array, ...]:
    """Put operands behind optimization barriers, one for each set of varying axes.

    In `shard_map`, a single barrier would make each operand vary along all those axes.
    """
    groups: dict[object, dict[int, Array]] = {}
    for i, operand in enumerate(operands):
        groups.setdefault(JAX.varying_axes(operand), {})[i] = operand
    hidden = collections.ChainMap(*map(jax.lax.optimization_barrier, groups.values()))
    return tuple(hidden[i] for i in range(len(operands)))


def _differentiable(function: Callable[..., list[Array]], program: Program) -> Any:
    """`function`, with the derivatives of the mathematics that the program rounds."""
    wrapped = jax.custom_jvp(lambda *operands: function(*operands))

    def jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
        # Leave out operands without a tangent: 0 times a masked -inf would be NaN.
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

        def smooth(changed: dict[int, Array]) -> list[Array]:
            return _interpret(_SMOOTH, program, *(dict(enumerate(primals)) | changed).values())

        return wrapped(*primals), jax.jvp(smooth, [{i: primals[i] for i in moving}], [moving])[1]

    wrapped.defjvp(jvp, symbolic_zeros=True)
    return wrapped


# Tracing does not know where its result will run. A primitive puts the choice off until lowering.
_program_p = Primitive("samebits")
_program_p.multiple_results = True


def _bind(program: Program, *operands: Array) -> list[Array]:
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in operands)]
    is_typed = any(mesh.explicit_axes or mesh.manual_axes for mesh in meshes)
    if is_typed and not _is_local(program, operands):
        return _as_operations(*operands, program=program)  # They work out the results' shardings.
    return list(_program_p.bind(*operands, program=program))


def _is_local(program: Program, operands: Sequence[Array]) -> bool:
    """Whether each device in `shard_map` can run a program alone, and all operands vary alike."""
    return (
        jax.sharding.get_abstract_mesh().are_all_axes_manual
        and len(set(map(JAX.varying_axes, operands))) == 1
        and not any(launch.kernel.split_axes for launch in program.kernels)
    )


def _as_operations(*operands: Array, program: Program) -> list[Array]:
    return _interpret(_INTERPRETERS[True], program, *operands)


@_program_p.def_abstract_eval
def _result_types(*operands: Any, program: Program) -> list[Any]:
    specs = [program.specs[register] for register in program.results]
    mapped = (x for x in operands if x.sharding.mesh.manual_axes)
    like = next(mapped, jax.core.ShapedArray((), bool))
    whole = jax.NamedSharding(like.sharding.mesh, jax.P())
    return [
        like.update(shape=shape, dtype=JAX.dtype(dtype), weak_type=False, sharding=whole)
        for dtype, shape in specs
    ]


def _lower_on_cpu(context: Any, *operands: Any, program: Program) -> Any:
    # A native call would gather sharded arrays, and means nothing to another process.
    native = devices.is_one(context) and not devices.is_export(context) and ffi.works()
    function: Callable[..., list[Array]] = ffi.call if native else _as_operations
    is_spread = not (native or devices.is_export(context) or devices.is_mapped(context))
    if is_spread and program.has_parts and ffi.works():
        context, function = devices.with_stand_ins(context), _with_native_parts
    # Tracing has checked the dtypes. A shard's call is lowered later, when x64 may be off.
    with jax.enable_x64(native or jax.enable_x64.value):
        return mlir.lower_fun(function, multiple_results=True)(context, *operands, program=program)


def _lower_elsewhere(context: Any, *operands: Any, program: Program) -> Any:
    if _has_chains(program) and not devices.is_export(context):
        devices.warn_of_emulation()
    return mlir.lower_fun(_as_operations, multiple_results=True)(
        context, *operands, program=program
    )


def _has_chains(program: Program) -> bool:
    return any(isinstance(launch, Product) and launch.terms for launch in program.launches)


def _with_native_parts(*operands: Array, program: Program) -> list[Array]:
    return _interpret(_GATHERING, program, *operands)


def _batch(operands: Sequence[Array], axes: Sequence[Any], *, program: Program) -> Any:
    function = functools.partial(_as_operations, program=program)
    return jax.vmap(function, in_axes=tuple(axes))(*operands), [0] * len(program.results)


_program_p.def_impl(_as_operations)  # Reached only under jax.disable_jit.
mlir.register_lowering(_program_p, _lower_elsewhere)
mlir.register_lowering(_program_p, _lower_on_cpu, platform="cpu")
batching.primitive_batchers[_program_p] = _batch
