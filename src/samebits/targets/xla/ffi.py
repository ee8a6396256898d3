"""The llvm target's kernels as a call through XLA's foreign function interface.

XLA cannot forget a handler, so there is one for each set of kernels, whatever the shapes. The plan
is a constant operand of the call, and goes when XLA drops the compiled program.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import string
import threading
import warnings

import jax
import numpy as np

from samebits.arrays.jax import JAX
from samebits.arrays.library import Array
from samebits.graph.kernel import Tracer
from samebits.graph.node import Level
from samebits.targets.llvm import Plan, runtime_for
from samebits.targets.machine import host, shipped
from samebits.targets.program import Program, Spec
from samebits.targets.sections import sections

_PROTOCOL = {"minor": 1, "execute": 3}
_MAX_OPERANDS = 192  # The time that XLA takes to compile a call grows with their square.
_MAX_RECYCLED = 1 << 20
"""Elements of optax's updates in one call: so few that XLA adds them while they are cached."""
_handlers: dict[str, object] = {}
"""The code that XLA may call, by the name under which it knows it."""
_registering = threading.Lock()
_threads = ctypes.c_int64(1)


def call(*operands: Array, program: Program) -> list[Array]:
    """The program's results. Updated arrays keep their buffers if the caller donated them."""
    recycled = sum(program.specs[register].size for register in program.recycled)
    if program.arity <= _MAX_OPERANDS and recycled <= _MAX_RECYCLED:
        return _call_whole(*operands, program=program)
    values, numbers = dict(enumerate(operands[: program.arity])), operands[program.arity :]
    for part, registers in sections(program, _MAX_OPERANDS, _MAX_RECYCLED):
        for register in set(registers[: part.arity]) - values.keys():
            dtype, shape = program.specs[register]
            values[register] = jax.numpy.zeros(shape, JAX.dtype(dtype))
        results = _call_whole(*map(values.get, registers[: part.arity]), *numbers, program=part)
        values.update(zip([registers[r] for r in part.results], results, strict=True))
    return [values[register] for register in program.results]


def _call_whole(*operands: Array, program: Program) -> list[Array]:
    order = program.returned(in_place=True) + program.written
    types = [
        jax.ShapeDtypeStruct(program.specs[r].shape, JAX.dtype(program.specs[r].dtype))
        for r in order
    ]
    aliases = {register: i for i, register in enumerate(order) if register < program.arity}
    aliases |= {argument: order.index(result) for result, argument in program.recycled.items()}
    plan = Plan(program, host(), in_place=True, threads=JAX.threads())
    _threads.value = max(
        _threads.value, runtime_for(host()).reserve(min(JAX.threads(), plan.chunks))
    )
    given = iter(operands[program.arity :])
    vectors = [next(given) if p else np.zeros(0, np.float32) for p in program.picks.values()]
    results = jax.ffi.ffi_call(_register(plan), types, input_output_aliases=aliases)(
        *operands[: program.arity], *vectors, plan.words.view(np.uint32)
    )
    by_register = dict(zip(order, results, strict=True))
    return [by_register[register] for register in program.results]


def _register(plan: Plan) -> str:
    """The name of a plan's handler. It holds no address, so JAX's persistent cache knows it."""
    called = [(kernel.digest, function) for kernel, function in plan.called]
    name = f"samebits_{hashlib.sha256(repr(called).encode()).hexdigest()[:32]}"
    if name in _handlers:
        return name
    runtime = runtime_for(host())
    source = string.Template(shipped("xla/handler.ll")).substitute(
        _PROTOCOL,
        count=len(called),
        functions=", ".join(f"i64 {x}" for x in np.frombuffer(plan.functions, np.uint64)),
        run=runtime.code.address("run"),
        threads=ctypes.addressof(_threads),
        pool=runtime.pool,
    )
    code = host().compile(source)
    with _registering:
        if name not in _handlers:
            handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(code.address("handler"))
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
            _handlers[name] = code, plan.called
    return name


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
