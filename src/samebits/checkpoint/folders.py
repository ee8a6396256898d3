"""Finds the files of a model in a folder or an index, as `save_pretrained` writes them."""

from __future__ import annotations

import json
import os
import re
from pathlib import PurePath

from samebits.checkpoint import container, records
from samebits.checkpoint.files import PathLike

# A file's name may include a variant, as in model.safetensors.index.fp16.json.
_WEIGHTS = re.compile(r"[^.].*\.safetensors(\.index(\.\w+)?\.json)?")
_SHARD = re.compile(r".*-\d+-of-\d+(\.\w+)?\.safetensors")


def model_in(folder: str) -> str:
    """The path of a folder's one safetensors file or index."""
    names = sorted(filter(_WEIGHTS.fullmatch, os.listdir(folder)))
    whole = [name for name in names if not _SHARD.fullmatch(name)]
    for name in (name for name in whole if name.endswith(".json")):
        shards = read_index(os.path.join(folder, name))
        whole = [other for other in whole if os.path.join(folder, other) not in shards]
    if len(whole) == 1:
        return os.path.join(folder, whole[0])
    if whole:
        problem = f"several models: {', '.join(whole)}. Give the path of one"
    elif names:
        problem = f"shards such as {names[0]}, but no index. Copy that too, or give one shard"
    else:
        problem = "no safetensors file or index. Give the path of one, or of its own folder"
    raise ValueError(f"{folder} is a folder with {problem}.")


def is_index(path: PathLike) -> bool:
    """Whether a file is named as JSON, and holds neither tensors nor a record."""
    if not (os.fspath(path).lower().endswith(".json") and os.path.isfile(path)):
        return False
    with open(path, "rb") as file:
        start = file.read(4096)
    return start[4:8] != bytes(4) and records.FORMAT.encode() not in start


def read_index(path: str) -> dict[str, set[str]]:
    """The path of each shard, with the names of its tensors."""
    with open(path, "rb") as file:
        try:
            index = json.loads(file.read(container.MAX_HEADER))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON ({error}). Copy it again.") from None
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not places or not isinstance(places, dict):
        raise ValueError(
            f"{path} is JSON, but has no weight_map with tensors. Give the path of a model's "
            "folder, index or safetensors file."
        )
    shards: dict[str, set[str]] = {}
    for name, shard in places.items():
        if not isinstance(shard, str) or PurePath(shard).anchor or ".." in PurePath(shard).parts:
            raise ValueError(
                f"{path} puts {name!r} in {shard!r}. Name a file in the index's own folder."
            )
        shards.setdefault(os.path.join(os.path.dirname(path), shard), set()).add(name)
    return shards
