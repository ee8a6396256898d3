"""Names by which a traced graph, which holds only text, refers to Python's objects."""

from __future__ import annotations

import collections
import dataclasses
import uuid
import weakref
from typing import Any

_known: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
"""The functions, classes and rules that graphs name. Dynamo drops a graph once one has died."""
_kept: collections.deque[_Kept] = collections.deque(maxlen=4096)


@dataclasses.dataclass
class _Kept:
    value: Any


def name_of(thing: Any) -> str:
    """A name for an object. A function's is the same in every process, unless it is taken."""
    if callable(thing):
        name = f"{getattr(thing, '__module__', '')}.{getattr(thing, '__qualname__', '')}"
    else:  # A value, such as a NumPy number. Perhaps nothing else keeps it alive.
        name, thing = uuid.uuid4().hex, _Kept(thing)
        _kept.append(thing)
    if _known.setdefault(name, thing) is not thing:
        _known[name := f"{name}@{id(thing):x}"] = thing
    return name


def named(name: str) -> Any:
    """The object of this name."""
    if (thing := _known.get(name)) is None:
        raise RuntimeError(
            f"This graph holds a call of samebits, {name}, that was traced in another process or "
            "has since left its cache. Trace the graph again, or import its module first."
        )
    return thing.value if isinstance(thing, _Kept) else thing
