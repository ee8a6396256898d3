"""Attention: what it requires of its arrays, and the views that `attention_blocks` gets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from samebits.arrays import arguments, dtypes
from samebits.arrays.library import Array, Shape, differ, surely
from samebits.autodiff.operation import RESULT, Fused, Work
from samebits.autodiff.trace import Port, Trace
from samebits.functions.attention_blocks import Attention
from samebits.graph.node import Level, make
from samebits.graph.value import const
from samebits.targets.building import Sweep, add_up, copy
from samebits.targets.program import Each, Program, Spec, broadcasts
from samebits.targets.views import View


def _attention(
    q: Spec, k: Spec, v: Spec, mask: Any = None, *, causal: bool = False, scale: Any = None
) -> dict[str, str]:
    for name, x in {"q": q, "k": k, "v": v}.items():
        if len(x.shape) < 3:
            raise ValueError(f"{name} has shape {x.shape}. Give it [..., heads, length, width].")
    if mask and mask.dtype not in ("bool", *dtypes.FLOATS):
        raise TypeError(
            f"mask has dtype {mask.dtype}. Pass bools that are True for what is seen, such as "
            "`mask != 0`, or floats to add to the scores."
        )
    if mask and len(mask.shape) > max(len(x.shape) for x in (q, k, v)):
        raise ValueError(f"mask has shape {mask.shape}, with more axes than q. Leave out the rest.")
    own = "hij"[max(0, 3 - len(mask.shape)) :] if mask else ""
    return {"q": "hid", "k": "hjd", "v": "hje", "mask": own, RESULT: "hie"}


class _Attention(Fused):
    indices = ("mask",)
    needs_result = True
    unfused = "write it with matmul and softmax"

    def result_lengths(self, shapes: Mapping[str, Shape], options: Mapping[str, Any]) -> Shape:
        q, k, v = (shapes[name] for name in "qkv")
        if surely(q[-1] != k[-1]):
            raise ValueError(f"q has shape {q} and k has shape {k}. Give them one width, the last.")
        if differ(k[-3:-1], v[-3:-1]):
            raise ValueError(
                f"k has shape {k} and v has shape {v}. Give them the same heads and length."
            )
        if surely(q[-3] != k[-3]) and (surely(k[-3] == 0) or surely(q[-3] % k[-3] != 0)):
            raise ValueError(
                f"q has {q[-3]} heads, which the {k[-3]} of k and v do not divide. Give q a "
                "multiple of their heads. The shapes are [..., heads, length, width]."
            )
        mask = shapes.get("mask", ())
        if not broadcasts(
            mask[len(mask) - len(options["axes"].split(" ")[3]) :] if mask else (),
            scores := (*q[-3:-1], k[-2]),
        ):
            raise ValueError(
                f"mask has shape {mask}, which does not broadcast to {scores}: the heads, the "
                "queries and the keys. For padding, give it the shape [batch, 1, 1, keys]."
            )
        return (*q[-3:-1], v[-1])

    def hints(self, trace: Trace) -> tuple[Port, ...]:
        wide = trace.results[0].node.dtype
        return tuple(
            Port(name, make("hint", wide, attr=name), wide, Level.GROUP, role=name, axes="hi")
            for name in ("shift", "total")
        )

    def separable(self, trace: Trace) -> str:
        return "h" if trace.steps or trace.constants["causal"] else "hi"

    def launch(self, work: Work) -> None:
        program, is_backward = work.program, bool(work.trace.steps)
        ports = {
            "grad" if i < work.trace.linear else x.role: x
            for i, x in enumerate(work.trace.operands)
        }
        x = {k: work.view(port, for_kernels=k not in "qkv") for k, port in ports.items()}
        q, v = (program.specs[x[name].register].shape for name in "qv")
        heads, group = v[-3], q[-3] // max(1, v[-3])
        lengths = dict(zip("gidje", (group, *q[-2:], *v[-2:]), strict=True))
        sums = []
        for port, register in work.results:
            name, view = "d" * is_backward + port.role, work.view(port, register)
            own = work.lengths(port, register)
            whole = {**work.batch, **{k: own[k] for k in port.axes}}
            if port.role == "mask":
                whole = {**work.batch, "h": q[-3], "i": q[-2], "j": v[-2]}
            x[name] = view
            if any(view.length(k) != n for k, n in whole.items()):
                x[name] = program.scratch(work.wide, whole)
                sums.append((x[name], whole, view))
        if "dmask" in x:  # Zeroed, since blocks that the causal mask hides are never written.
            copy(program, None, x["dmask"])
        for name in x.keys() - {"k", "v", "dk", "dv"}:
            x[name] = x[name].split("h", {"h": (heads, group), "g": (group, 1)})
        if work.trace.constants["causal"] and lengths["i"] > 1:
            x["earlier"] = _earlier(program, lengths["i"], lengths["j"])
        if not is_backward:
            x["one"] = _filled(program, 1, work.wide)
        maths, items = Attention(lengths, work.wide), {**work.batch, "h": heads}
        if 0 in (*items.values(), group, lengths["i"]):
            for port, register in work.results:
                copy(program, None, work.view(port, register))
            return
        program.launches.append(Each(items, x, maths.backward if is_backward else maths.forward))
        for terms, whole, out in sums:  # A shard may hold just one head.
            add_up(program, terms, whole, out, work.wide, [k for k, n in whole.items() if n == 1])


def _earlier(program: Program, queries: int, keys: int) -> View:
    """The causal mask, as a view of one line of bools: each row is the previous, shifted by one."""
    line = program.scratch("bool", {"j": queries + keys + 1})
    for span, is_seen in (range(keys), True), (range(keys, queries + keys + 1), False):
        with Sweep(program, {"j": len(span)}, "j") as sweep:
            sweep.write(line.part(j=span), const(is_seen, "bool"))
    return line.split("j", {"i": (queries, -1), "j": (keys, 1)}, queries - 1)


def _filled(program: Program, number: float, dtype: str) -> View:
    view = program.scratch(dtype, {})
    with Sweep(program, {}) as sweep:
        sweep.write(view, const(number, dtype))
    return view


_ATTENTION = _Attention(_attention, limits={"scale": arguments.FINITE})


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: Any = None,
    causal: bool = False,
    scale: Any = None,
    dtype: Any = None,
    compiled: bool = True,
) -> Array:
    """`softmax(scale * q @ k.T + mask) @ v` for each head, in memory that is linear in the length.

    A query's weights are `exp(score - largest score)`. They, and the values that they weigh, are
    summed in chains over the keys, as in `matmul`, and one sum is divided by the other. A hidden
    key is left out, whatever it and its value hold. So a query's result is the same alone, in a
    batch, among padding and with a cache. One that sees no key gives zeros.

    Args:
        q: [..., heads, queries, width].
        k: [..., heads, keys, width]. With fewer heads than `q`, each serves an equal group of
            consecutive query heads.
        v: As `k`, but of any width.
        mask: Broadcasts to [..., heads, queries, keys]. Bools are True for what is seen. Floats
            are added to the scores, and -inf hides a key.
        causal: Whether a query sees no later key. The last query is aligned with the last key.
        scale: By default `1 / sqrt(width)`.
        dtype: The result's dtype. By default, that of `q`.
        compiled: False computes one operation at a time, to the same bits.

    Example:
        >>> import numpy as np, samebits as sb
        >>> x, v = np.zeros((1, 2, 4), np.float32), np.float32([[[1], [3]]])
        >>> sb.attention(x, x, v, causal=True).ravel()
        array([1., 2.], dtype=float32)
    """
    options = {"causal": causal, "scale": scale}
    return _ATTENTION.along(None, [q, k, v, mask], options, dtype, compiled)
