"""Reads a tree from a file."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Mapping, Sequence

from samebits.arrays import arguments
from samebits.arrays.trees import Tree
from samebits.checkpoint import elements
from samebits.checkpoint.elements import Form
from samebits.checkpoint.files import PathLike
from samebits.checkpoint.leaf import Leaf
from samebits.checkpoint.leaves import named_leaves
from samebits.checkpoint.reader import reading

_SHOWN = 5


def load(path: PathLike, like: Tree = None, *, ignore: str | Sequence[str] = ()) -> Tree:
    """Read a file of `save`, or any other safetensors file, bit for bit. Nothing is converted.

    Args:
        path: The file, or a folder or an index that `save_pretrained` wrote, sharded or not.
        like: A tree with the names, dtypes and shapes of the file. The result has its structure,
            and each leaf the library, device and sharding of its counterpart, whose values are
            neither read nor changed. A `jax.ShapeDtypeStruct` will do for a leaf. Without `like`,
            the result is a flat dict of NumPy arrays by name.
        ignore: One or more patterns, such as "state.*". A tensor that matches is skipped, unless
            `like` has it. So "*" reads just the names in `like`.

    Raises:
        ValueError: The file is truncated or corrupted, has a newer format, or does not fit `like`.
    """
    leaves, structure = named_leaves(like)
    with reading(path) as file:
        unread = _matching(ignore, file.forms) - leaves.keys()
        forms = {name: form for name, form in file.forms.items() if name not in unread}
        for name, form in forms.items():
            if form.dtype in elements.PACKED:
                raise ValueError(
                    f"{path} holds {name!r} as {form.dtype}, whose elements share bytes. Read it "
                    "with the library that wrote it."
                )
        if like is None:
            return dict(sorted((name, file.tensor(name)) for name in forms))
        if misfits := _misfits(forms, leaves):
            part = " To read only a part, name the rest in `ignore`." * bool(forms.keys() - leaves)
            if leaves.keys() - forms:
                part += " If a weight is tied and was saved once, leave its other name out."
            raise ValueError(
                f"{path} does not fit `like`: {'; '.join(misfits)}. Build the model and the "
                f"optimizer as they were when it was saved, or load it without `like`.{part}"
            )
        loaded = {name: leaves[name].like(file.tensor(name)) for name in forms}
    return structure.unflatten([loaded[name] for name in leaves])


def _matching(ignore: str | Sequence[str], names: Collection[str]) -> set[str]:
    patterns = [ignore] if isinstance(ignore, str) else ignore
    if not isinstance(patterns, Collection) or not all(isinstance(x, str) for x in patterns):
        raise TypeError(f"ignore must be a pattern such as 'state.*', or a list, got {ignore!r}.")
    found: set[str] = set()
    for pattern in patterns:
        if not (matches := {name for name in names if fnmatch.fnmatchcase(name, pattern)}):
            tops = sorted({name.partition(".")[0] + ".*" * ("." in name) for name in names})
            hint = arguments.suggestion(pattern, tops[:20])
            raise ValueError(f"ignore has {pattern!r}, which matches no tensor of the file. {hint}")
        found |= matches
    return found


def _misfits(forms: Mapping[str, Form], leaves: Mapping[str, Leaf]) -> list[str]:
    kinds = {
        "the file lacks ": [repr(name) for name in leaves if name not in forms],
        "`like` lacks ": [repr(name) for name in sorted(forms) if name not in leaves],
        "the file has ": [
            f"{name!r} as {forms[name]} instead of {leaf.form}"
            for name, leaf in leaves.items()
            if name in forms and not leaf.accepts(forms[name])
        ],
    }
    return [lead + _some(items) for lead, items in kinds.items() if items]


def _some(items: list[str]) -> str:
    more = f" and {len(items) - _SHOWN} more" if len(items) > _SHOWN else ""
    return ", ".join(items[:_SHOWN]) + more
