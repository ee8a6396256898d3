"""`record`, which writes a hash of each operation's inputs and results."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

import samebits
from samebits.arrays.torch import TORCH
from samebits.arrays.torch_modes import OwnMode, count_writes, has_subclass, is_faked, unwatched
from samebits.autodiff.torch import name_in
from samebits.checkpoint import digest, records
from samebits.checkpoint.files import PathLike
from samebits.torch.frames import callers, frames
from samebits.torch.scope.tables import name_of

_MOST_NODES = 1 << 18
"""How many of autograd's latest nodes have their module and source line remembered."""
_PLACEMENT = "device", "layout", "pin_memory", "non_blocking", "memory_format"
_OPTION = int | float | complex | str | torch.dtype | None
_Place = tuple[str | None, str | None]


@contextlib.contextmanager
def record(path: PathLike) -> Iterator[None]:
    """Write a line to a file for each of this thread's operations, for `samebits diff`.

    It works with and without `reproducible`. Each line is written as its operation ends, so the
    record of a run that was killed can be read. Hashing every tensor makes a run several times
    slower. While it records, `torch.empty` gives zeros, so that no hash covers garbage.
    """
    with open(path, "w", buffering=1, encoding="ascii", newline="\n") as file:
        about = records.header(samebits=samebits.__version__, torch=torch.__version__)
        print(json.dumps(about), file=file)
        with _Recorder(file) as recorder, register_optimizer_step_post_hook(recorder.count_step):
            yield


class _Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, file: TextIO) -> None:
        super().__init__()
        self._file, self._process, self._lock = file, os.getpid(), threading.Lock()
        self._step = 0
        self._names = WeakIdKeyDictionary()
        self._origins: collections.OrderedDict[int, _Place] = collections.OrderedDict()

    def count_step(self, *_: object) -> None:
        self._step += 1

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if is_faked() or not isinstance(op, OpOverload):
            return op(*args, **kwargs)
        if has_subclass(types):
            return NotImplemented
        name = name_of(op)
        # A collective has not ended when it returns, and a forked loader is no part of the run.
        if op.is_view or "c10d" in op.namespace or os.getpid() != self._process:
            return op(*args, **kwargs)
        if name.removeprefix("new_").startswith("empty"):
            return _zeroed(0, op(*args, **kwargs))
        if name.startswith("resize_"):
            return _zeroed(args[0].untyped_storage().nbytes(), op(*args, **kwargs))
        count_writes(op, args)
        given = dict(zip((x.name for x in op._schema.arguments), args, strict=False)) | kwargs
        names = [x.name for x in op._schema.arguments if not (x.is_out or x.name in _PLACEMENT)]
        read = tree_leaves([given[name] for name in names if name in given])
        if torch.Tag.nondeterministic_seeded in op.tags:
            read.append((kwargs.get("generator") or torch.default_generator).get_state())
        inputs, result = _hashes(read), op(*args, **kwargs)
        written = [given.get(x.name) for x in op._schema.arguments if x.is_write]
        results = _hashes({id(x): x for x in tree_leaves([result, written])}.values())
        if op.namespace == "samebits":  # Its strings hold names that change from run to run.
            name = f"samebits::{name_in(args[0])}" if name == "samebits::function" else name
            read = []
        options = repr([x for x in read if isinstance(x, _OPTION)])
        with self._lock:
            is_backward, (module, source) = self._place()
            facts = _is_stock(op), name, options, inputs, results
            line = records.Operation(self._step, is_backward, module, source, *facts)
            print(json.dumps(vars(line), separators=(",", ":")), file=self._file)
        return result

    def _place(self) -> tuple[bool, _Place]:
        node = torch._C._current_autograd_node()
        if node and not torch.is_grad_enabled() and node._sequence_nr() in self._origins:
            return True, self._origins[node._sequence_nr()]
        frame = next(callers(), None)
        place = self._module(), frame and f"{frame.f_code.co_filename}:{frame.f_lineno}"
        # Autograd has just numbered this operation's node, or that of its Function, if any.
        self._origins.setdefault(torch._C._autograd._get_sequence_nr() - 1, place)
        if len(self._origins) > _MOST_NODES:
            self._origins.popitem(last=False)
        return node is not None, place

    def _module(self) -> str | None:
        """The innermost module that is running, by its path from the outermost."""
        code = torch.nn.Module._call_impl.__code__
        running = [frame.f_locals["self"] for frame in frames() if frame.f_code is code]
        if not running:
            return None
        inner, outer = running[0], running[-1]
        if id(inner) not in self._names.get(outer, ()):
            found = outer.named_modules(prefix=type(outer).__name__)
            self._names[outer] = {id(inner): type(inner).__name__} | {id(x): k for k, x in found}
        return self._names[outer][id(inner)]  # type: ignore[no-any-return]


def _is_stock(op: OpOverload) -> bool:
    modes = _get_current_dispatch_mode_stack()
    is_checked = any(isinstance(x, OwnMode) and not x.allows(op) for x in modes)
    return not (is_checked or op.namespace == "samebits")


def _zeroed(start: int, x: Tensor) -> Tensor:
    if not TORCH.flaw(x):
        x.untyped_storage()[start:].fill_(0)
    return x


def _hashes(values: Any) -> list[records.Tensor]:
    with unwatched():
        return [_hash(x) for x in values if isinstance(x, Tensor) and not x.is_nested]


def _hash(x: Tensor) -> records.Tensor:
    dense = x if x.layout is torch.strided else x.to_dense()
    text = None if TORCH.flaw(dense) else digest([dense])[:16]
    return records.Tensor(str(x.dtype).removeprefix("torch."), list(x.shape), text)
