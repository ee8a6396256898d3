"""The llvm target's kernels as a call through XLA's foreign function interface."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib.resources
import itertools
import string
import warnings

import jax
import numpy as np

from samebits.arrays.jax import JAX
from samebits.arrays.library import Array
from samebits.graph.kernel import Tracer
from samebits.graph.node import Level
from samebits.targets.llvm.machine import host
from samebits.targets.llvm.plan import Plan
from samebits.targets.llvm.runtime import runtime_for
from samebits.targets.program import Program, Spec
from samebits.targets.sections import Section, sections

_PROTOCOL = {"minor": 1, "execute": 3}
_MAX_OPERANDS = 192  # The time that XLA takes to compile a call grows with their square.
_serial = itertools.count()


def call(*operands: Array, program: Program) -> list[Array]:
    """The program's results. Updated arrays keep their buffers if the caller donated them."""
    if program.arity <= _MAX_OPERANDS:
        return _call_whole(*operands, program=program)
    values, numbers = dict(enumerate(operands[: program.arity])), operands[program.arity :]
    for part, registers in _sections(program):
        for register in set(registers[: part.arity]) - values.keys():
            dtype, shape = program.specs[register]
            values[register] = jax.numpy.zeros(shape, JAX.dtype(dtype))
        results = _call_whole(*map(values.get, registers[: part.arity]), *numbers, program=part)
        values.update(zip([registers[r] for r in part.results], results, strict=True))
    return [values[register] for register in program.results]


@functools.cache
def _sections(program: Program) -> list[Section]:
    return list(sections(program, _MAX_OPERANDS))


def _call_whole(*operands: Array, program: Program) -> list[Array]:
    order = program.returned(in_place=True) + program.written
    types = [
        jax.ShapeDtypeStruct(program.specs[r].shape, JAX.dtype(program.specs[r].dtype))
        for r in order
    ]
    aliases = {register: i for i, register in enumerate(order) if register < program.arity}
    aliases |= {argument: order.index(result) for result, argument in program.recycled.items()}
    name, _ = _register(program, JAX.threads())
    results = jax.ffi.ffi_call(name, types, input_output_aliases=aliases)(*operands)
    by_register = dict(zip(order, results, strict=True))
    return [by_register[register] for register in program.results]


@functools.cache  # XLA cannot forget a handler, so its code and tables must stay as well.
def _register(program: Program, threads: int) -> tuple[str, object]:
    plan, runtime = Plan(program, host(), in_place=True), runtime_for(host())
    vectors = [dtype for dtype, positions in program.picks.items() if positions]
    operands = program.arity + len(vectors)
    places = {dtype: program.arity + i for i, dtype in enumerate(vectors)}
    text = importlib.resources.files(__package__).joinpath("handler.ll").read_text(encoding="utf-8")
    source = string.Template(text).substitute(
        _PROTOCOL,
        operands=operands,
        results=len(program.results),
        table_size=8 * (operands + len(program.results)),
        singles=places.get("float32", 0),
        doubles=places.get("float64", 0),
        run=runtime.code.address("run"),
        plan=plan.address,
        threads=runtime.reserve(min(threads, plan.chunks)),
        pool=runtime.pool,
    )
    code = host().compile(source)
    # The name holds no address, so that JAX's persistent cache finds it again in the next process.
    shapes = hashlib.sha256(repr(program.specs).encode()).hexdigest()[:16]
    name = f"samebits_{next(_serial)}_{shapes}"
    handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(code.address("handler"))
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return name, (plan, code)


@functools.cache
def works() -> bool:
    """Whether this XLA accepts our handlers and passes them what they expect. Warns if not."""
    t, spec = Tracer(), Spec("float32", (3,))
    x, factor = t.read("x", "float32"), t.read("factor", "float32", Level.SHARED)
    t.write("x", x * factor)
    t.write("y", x + factor)
    program = Program([spec])
    slots = {"x": 0, "y": program.result(spec, 0, "y"), "factor": program.number(0, "float32")}
    program.launch(t.kernel(), slots)
    try:
        # A running backend refuses a handler at once. One yet to start would fail the user's call.
        device = jax.devices("cpu")[0]
        with jax.core.eval_context():
            operands = jax.device_put([np.array(x, np.float32) for x in ([1, 2, 3], [5])], device)
            results = jax.jit(functools.partial(call, program=program))(*operands)
        if [result.tolist() for result in results] == [[6, 7, 8], [5, 10, 15]]:
            return True
        cause = "a test call gave a wrong result"
    except jax.errors.JaxRuntimeError as error:
        cause = str(error)
    warnings.warn(
        f"samebits cannot call its native kernels from JAX {jax.__version__} ({cause}). It will "
        "use XLA's own operations, which give the same bits more slowly. Upgrade samebits.",
        RuntimeWarning,
        stacklevel=1,
    )
    return False
