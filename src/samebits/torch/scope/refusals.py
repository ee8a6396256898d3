"""The errors of the scope, and the names that `allow` takes."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from samebits.arrays.refusals import cannot
from samebits.torch.frames import callers
from samebits.torch.scope.operands import FLOATS, holds_floats
from samebits.torch.scope.tables import Handler, Unsupported, name_of


def stem(name: str) -> str:
    """An operation's name without outer underscores or `_backward`, as `allow` compares it."""
    *namespace, own = name.split("::")
    return "::".join([*namespace, own.strip("_").partition("_backward")[0]])


def allowed_names(allow: Iterable[Any]) -> frozenset[str]:
    """The stems of some operations, which are given by name or as those of `torch.ops`."""
    return frozenset(map(_stem_of, [allow] if isinstance(allow, str) else allow))


def _stem_of(entry: Any) -> str:
    if isinstance(entry, OpOverload | torch._ops.OpOverloadPacket):
        entry = str(entry)
    if not isinstance(entry, str):
        raise TypeError(
            f"allow takes names such as 'linalg_eigh', as a refusal gives, not {entry}."
        )
    words = entry.replace("::", ".").removeprefix("torch.").removeprefix("ops.").split(".")
    if len(words) > 1 and words[0] not in ("aten", "linalg", "fft", "special"):
        return stem("::".join(words[:2]))  # Its library may not be loaded yet.
    name = stem(words[1] if words[0] == "aten" and words[1:] else "_".join(words))
    known = _aten_stems()
    if name not in known:
        near = difflib.get_close_matches(name, sorted(known), 1)
        raise ValueError(
            f"allow has {entry!r}, which is not an operation of torch. Give the name that the "
            f"refusal gave{f', such as {near[0]!r}' if near else ''}."
        )
    return name


def _aten_stems() -> set[str]:
    names = (name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names())
    return {stem(name.removeprefix("aten::")) for name in names if name.startswith("aten::")}


def refusal(op: OpOverload, case: str = "") -> NotImplementedError:
    """The error for an operation whose bits we cannot vouch for."""
    places = [(frame.f_code.co_filename, frame.f_lineno) for frame in callers()]
    name = name_of(op)
    allowance = f'reproducible(allow=["{name}"]) or `samebits run --allow {name}`'
    return cannot(name + case, places, allowance)


def explained(op: OpOverload, handler: Handler, args: Any, kwargs: Any) -> Any:
    """Call a handler. Its Unsupported, TypeError or ValueError becomes a refusal or RuntimeError.

    Within an operator torch would swallow a TypeError, and its own kernels raise RuntimeError.
    """
    try:
        return handler(*args, **kwargs)
    except Unsupported as error:
        raise refusal(op, f" {error}") from None
    except (TypeError, ValueError) as error:
        for x in tree_leaves(args):
            if holds_floats(x) and x.dtype not in FLOATS:
                raise refusal(op, f" on {x.dtype}") from None
        raise RuntimeError(
            f"{name_of(op)}, under samebits.torch.reproducible(): {error}"
        ) from error
