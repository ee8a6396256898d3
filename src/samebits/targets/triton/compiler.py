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
    """The function that a source defines. `names` join its globals."""
    # `tl.sum` and `tl.max` can be interpreted only if a variable was set before Triton's import.
    combiners = {"plus": tl.standard._sum_combine, "larger": tl.standard._elementwise_max}
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, **combiners, **names}
    exec(compile(source.text, _FILE, "exec", dont_inherit=True), scope)
    return scope[source.name]  # type: ignore[no-any-return]


def compile_for(source: Source, capability: int) -> Any:
    """Triton's compiled kernel for a compute capability, such as 90. It is cached on disk.

    Every parameter is an int64, so no launch can ask for another specialisation.
    """
    with _file_lock:  # Triton reads the text back through `inspect`, once.
        linecache.cache[_FILE] = len(source.text), None, source.text.splitlines(True), _FILE
        function = triton.JITFunction(function_of(source))
    options = {"num_warps": source.warps, "enable_fp_fusion": False, "sanitize_overflow": False}
    if "tl.float64" in source.text:  # Given no limit, ptxas spills to save a few registers.
        options["maxnreg"] = min(_THREAD_REGISTERS, _PROGRAM_REGISTERS // (source.warps * WARP))
    return triton.compile(
        ASTSource(function, dict.fromkeys(function.arg_names, "i64")),
        target=GPUTarget("cuda", capability, WARP),
        options=options,
    )
