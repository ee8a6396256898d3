"""The bridge to `torch.compile` and torch's modes: a call becomes ops that they cannot rewrite.

Dynamo traces only the few lines here that flatten the arguments. Those are then rebuilt for the
ordinary call, with all its checks. A function makes that call while torch traces, and a step when
its op runs.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch.autograd import forward_ad

from samebits.arrays import torch_modes
from samebits.arrays.trees import Tree
from samebits.targets import names

Skeleton: TypeAlias = tuple[Any, ...]
"""A tree without its tensors and floats, as nested tuples of constants."""

READS_THE_HOST = (torch.Tag.cudagraph_unsafe,)
"""The tags of an op that reads numbers in Python, which a CUDA graph would freeze."""


@torch.compiler.assume_constant_result
def _name(thing: Any) -> str:
    return names.name_of(thing)


@torch.compiler.assume_constant_result
def _text(constants: tuple[Any, ...]) -> str:
    """Nested tuples as the text of a literal. Any object in them becomes a list of its name."""

    def literal(x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(literal, x))
        return x if x is None or type(x) in (bool, int, float, str) else [_name(x)]

    return repr(literal(constants))


@functools.lru_cache(maxsize=64)
def _parse(text: str) -> Any:
    def revived(x: Any) -> Any:
        if isinstance(x, tuple):
            return tuple(map(revived, x))
        return names.named(*x) if isinstance(x, list) else x

    return revived(ast.literal_eval(text))


def _strip(tree: Tree, tensors: list[torch.Tensor], floats: list[float]) -> Skeleton:
    if isinstance(tree, torch.Tensor):
        tensors.append(tree)
        return ("tensor",)
    if isinstance(tree, Constant):
        return "exact", tree.value.hex()
    if isinstance(tree, float):  # An input: as a constant, each new value would recompile.
        floats.append(tree)
        return ("float",)
    if isinstance(tree, dict):
        return "dict", type(tree), tuple(tree), *[_strip(x, tensors, floats) for x in tree.values()]
    if isinstance(tree, list | tuple):
        return "sequence", type(tree), (), *[_strip(x, tensors, floats) for x in tree]
    if tree is None or isinstance(tree, bool | str):
        return "constant", tree
    if isinstance(tree, int):
        return "constant", operator.index(tree)  # This keeps Dynamo from making it symbolic.
    if dataclasses.is_dataclass(tree):
        keys = tuple(field.name for field in dataclasses.fields(tree))
        return (
            "record",
            type(tree),
            keys,
            *[_strip(getattr(tree, n), tensors, floats) for n in keys],
        )
    id(tree)  # Makes Dynamo guard on which object this is.
    return "object", _name(tree)


def _rebuild(skeleton: Skeleton, tensors: Iterator[torch.Tensor], floats: Iterator[float]) -> Tree:
    kind = skeleton[0]
    if kind in ("tensor", "float"):
        return next(tensors if kind == "tensor" else floats)
    if kind == "exact":
        return float.fromhex(skeleton[1])
    if kind in ("constant", "object"):
        return skeleton[1] if kind == "constant" else names.named(skeleton[1])
    make, keys = skeleton[1], skeleton[2]
    children = [_rebuild(child, tensors, floats) for child in skeleton[3:]]
    if kind == "sequence":
        return make(*children) if hasattr(make, "_fields") else make(children)
    items = dict(zip(keys, children, strict=True))
    return make(**items) if kind == "record" else make(items)


class Constant(NamedTuple):
    """A float that is to be a constant of the graph."""

    value: float


def as_tensor(number: float) -> torch.Tensor:
    """A number as a tensor, in the one way that does not make it a constant of the graph."""
    return torch.ones((), dtype=torch.float64, device="cpu") * number


def as_beside(x: Any, other: torch.Tensor) -> Any:
    """An array of NumPy as a tensor on the device of another. Anything else stays as it is."""
    return torch.as_tensor(x, device=other.device) if isinstance(x, np.ndarray) else x


def inline(function: Callable[..., Tree], arguments: Sequence[Tree]) -> Tree:
    """`function(*arguments)`, run as plain Python on torch's fake tensors, not read by Dynamo.

    It gets each float as a tensor. All that it does must be ops, which the graph then holds.
    """
    tensors: list[torch.Tensor] = []
    floats: list[float] = []
    key = _text((function, _strip(arguments, tensors, floats)))
    return _inlined(key, tensors, [as_tensor(x) for x in floats], _dual_level())


@torch.compiler.assume_constant_result
def _dual_level() -> int:
    return int(forward_ad._current_level)


@torch.compiler.allow_in_graph
def _inlined(key: str, tensors: list[torch.Tensor], floats: list[Any], dual_level: int) -> Tree:
    """A compiled graph enters forward mode only in C++, so set Python's dual level to match."""
    function, skeleton = _parse(key)
    outer = forward_ad._current_level
    forward_ad._current_level = max(outer, dual_level)
    try:
        return function(*_rebuild(skeleton, iter(tensors), iter(floats)))
    finally:
        forward_ad._current_level = outer


def call(
    function: Callable[[Tree, Tree], Tree], subject: Tree, rest: Tree, *, in_place: bool
) -> Tree:
    """`function(subject, rest)`, which returns a tree like `subject` or updates it in place."""
    subjects: list[torch.Tensor] = []
    others: list[torch.Tensor] = []
    floats: list[float] = []
    skeletons = _strip(subject, subjects, floats), _strip(rest, others, floats)
    numbers = torch.stack([as_tensor(x) for x in [*floats, 0.0]])
    key = _text((function, skeletons))
    with torch.no_grad():
        if in_place:
            _update(key, subjects, others, numbers)
            return subject
        results = _compute(key, subjects, others, numbers)
    return _rebuild(skeletons[0], iter(results), iter(floats))


def call_for(function: Callable[[Tree, Tree], Tree], like: Any, dtype: str, rest: Tree) -> Any:
    """`function(_, rest)`, which returns one tensor of this dtype and the shape of `like`."""
    return call(function, torch.empty_like(like, dtype=getattr(torch, dtype)), rest, in_place=False)


def _run(key: str, tensors: Sequence[torch.Tensor], numbers: torch.Tensor) -> tuple[Tree, Skeleton]:
    function, skeletons = _parse(key)
    supply = iter(tensors), iter(numbers.tolist())
    with torch_modes.unwatched():
        return function(*[_rebuild(skeleton, *supply) for skeleton in skeletons]), skeletons[0]


def _tensors_of(tree: Tree, skeleton: Skeleton) -> Iterator[torch.Tensor]:
    if skeleton[0] == "tensor":
        yield tree
    for i, child in enumerate(skeleton[3:]):
        key: Any = i if skeleton[0] == "sequence" else skeleton[2][i]
        yield from _tensors_of(getattr(tree, key) if skeleton[0] == "record" else tree[key], child)


@torch.library.custom_op("samebits::update", mutates_args=("subjects",), tags=READS_THE_HOST)
def _update(
    key: str, subjects: list[torch.Tensor], others: list[torch.Tensor], numbers: torch.Tensor
) -> None:
    _run(key, subjects + others, numbers)


@torch.library.custom_op("samebits::compute", mutates_args=(), tags=READS_THE_HOST)
def _compute(
    key: str, subjects: list[torch.Tensor], others: list[torch.Tensor], numbers: torch.Tensor
) -> list[torch.Tensor]:
    results = _tensors_of(*_run(key, subjects + others, numbers))
    # An op may return none of its inputs, and must lay out its results as it has announced.
    return [
        new if new is not old and new.stride() == old.stride() else torch.empty_like(old).copy_(new)
        for new, old in zip(results, subjects, strict=True)
    ]


@_compute.register_fake
def _(
    key: str, subjects: list[torch.Tensor], others: list[torch.Tensor], numbers: torch.Tensor
) -> list[torch.Tensor]:
    refuse_meta(subjects + others)
    return [torch.empty_like(subject) for subject in subjects]


@_update.register_fake
def _(
    key: str, subjects: list[torch.Tensor], others: list[torch.Tensor], numbers: torch.Tensor
) -> None:
    refuse_meta(subjects + others)


def refuse_meta(tensors: Sequence[torch.Tensor]) -> None:
    """Refuse a mix of meta and real tensors: torch would run the op's fake kernel on them."""
    if len({tensor.is_meta for tensor in tensors}) > 1:
        raise TypeError(
            "A tensor is on the meta device and holds no values; move it to a real one."
        )
