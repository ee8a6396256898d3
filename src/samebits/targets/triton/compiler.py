"""From generated source to a Python function, and on to machine code. It needs no GPU."""

from __future__ import annotations

import linecache
import threading
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from samebits.targets.triton.source import Source
from samebits.targets.triton.stages import WARP

_THREAD_REGISTERS, _PROGRAM_REGISTERS = 255, 1 << 16
_FILE, _file_lock = "<samebits>", threading.Lock()


def function_of(source: Source, **names: Any) -> Callable[..., None]:
    """The function that a source defines. `names` must give it `times`, `fused` and `dot`."""
    # `tl.sum` and `tl.max` can be interpreted only if a variable was set before Triton's import.
    combiners = {"plus": tl.standard._sum_combine, "larger": tl.standard._elementwise_max}
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, **combiners, **names}
    exec(compile(source.text, _FILE, "exec", dont_inherit=True), scope)
    return scope[source.name]  # type: ignore[no-any-return]


def _unpacked_product(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """`x * y` as an instruction of its own, which is never fused with a sum.

    From sm_100 on, LLVM packs products in pairs, which ptxas 12.9 fuses in spite of `.rn`.
    """
    return tl.inline_asm_elementwise(
        "mul.rn.f32 $0, $1, $2;", "=f,f,f", [x, y], tl.float32, is_pure=True, pack=1
    )


def compile_for(source: Source, capability: int) -> Any:
    """Triton's compiled kernel for a compute capability, such as 90. It is cached on disk.

    Every parameter is an int64, so no launch can ask for another specialisation.
    """
    times = triton.JITFunction(_unpacked_product) if capability >= 100 else tl.mul
    with _file_lock:  # Triton reads the text back through `inspect`, once.
        linecache.cache[_FILE] = len(source.text), None, source.text.splitlines(True), _FILE
        function = triton.JITFunction(function_of(source, times=times, fused=tl.fma, dot=tl.dot))
    options = {"num_warps": source.warps, "enable_fp_fusion": False, "sanitize_overflow": False}
    options["num_stages"] = source.stages
    if "tl.float64" in source.text:  # Given no limit, ptxas spills to save a few registers.
        options["maxnreg"] = min(_THREAD_REGISTERS, _PROGRAM_REGISTERS // (source.warps * WARP))
    return triton.compile(
        ASTSource(function, dict.fromkeys(function.arg_names, "i64")),
        target=GPUTarget("cuda", capability, WARP),
        options=options,
    )
