"""What our format adds to safetensors, in its metadata: a version, checksums and complex128."""

from __future__ import annotations

import re
import reprlib
import zlib
from collections.abc import Mapping

from samebits.checkpoint import container
from samebits.checkpoint.container import Entry
from samebits.checkpoint.elements import Form
from samebits.checkpoint.flaws import FileFlaw, corrupted
from samebits.checkpoint.scanner import Scanner

VERSION = 1
_FORMAT, _CHECKSUMS, _COMPLEX = _KEYS = "samebits.format", "samebits.crc32", "samebits.complex128"


def initial_checksum(name: str, form: Form) -> int:
    """The CRC-32 of a tensor's name, dtype and shape. Its checksum goes on over the data."""
    return zlib.crc32(f"{name}\0{form.dtype}\0{','.join(map(str, form.shape))}\0".encode())


def encode_header(forms: Mapping[str, Form], checksums: Mapping[str, int]) -> bytes:
    """The header of one of our files. Its length does not depend on the checksums."""
    pairs = {
        name: Form("float64", (*form.shape, 2))
        for name, form in forms.items()
        if form.dtype == "complex128"
    }
    metadata = {
        "format": "pt",  # Hugging Face's loaders refuse metadata without it.
        _FORMAT: str(VERSION),
        _CHECKSUMS: container.to_json({name: f"{checksums[name]:08x}" for name in forms}),
        _COMPLEX: container.to_json(list(pairs)),
    }
    return container.encode_header({**forms, **pairs}, metadata)


def interpret(
    entries: Mapping[str, Entry], metadata: Mapping[str, str]
) -> tuple[dict[str, Entry], dict[str, int]]:
    """The tensors as they were saved, and their checksums: none if the file is not ours."""
    if metadata.keys().isdisjoint(_KEYS):
        return dict(entries), {}
    if _FORMAT in metadata:
        _check_version(metadata[_FORMAT])
    for key in _KEYS:
        if key not in metadata:
            raise corrupted(f"its metadata lacks {key}")
    return _with_complex(entries, metadata[_COMPLEX]), _checksums(entries, metadata[_CHECKSUMS])


def _check_version(version: str) -> None:
    if not re.fullmatch("[1-9][0-9]{0,8}", version):
        raise corrupted(f"its format version is {reprlib.repr(version)}")
    if int(version) > VERSION:
        raise FileFlaw(
            f"has format {version}, but this samebits reads up to {VERSION}. Upgrade samebits."
        )


def _checksums(entries: Mapping[str, Entry], text: str) -> dict[str, int]:
    listed, checksums = Scanner(text, _CHECKSUMS), {}
    flaw = corrupted(f"{_CHECKSUMS} does not hold checksums")
    if listed.peek() != "{":
        raise flaw
    for name in listed.members():
        if not (isinstance(x := listed.value(), str) and re.fullmatch("[0-9a-f]{8}", x)):
            raise flaw
        if name not in entries:
            raise _disagreement(name)
        checksums[name] = int(x, 16)
    listed.finish()
    if missing := entries.keys() - checksums.keys():
        raise _disagreement(min(missing))
    return checksums


def _disagreement(name: str) -> FileFlaw:
    return corrupted(f"its tensors and its checksums disagree on whether it holds {name!r}")


def _with_complex(entries: Mapping[str, Entry], text: str) -> dict[str, Entry]:
    listed, result = Scanner(text, _COMPLEX), dict(entries)
    flaw = corrupted(f"{_COMPLEX} does not list pairs of float64")
    if listed.peek() != "[":
        raise flaw
    for name in listed.items():
        match isinstance(name, str) and result.get(name):
            case Entry(Form("float64", (*shape, 2)), start):
                result[name] = Entry(Form("complex128", tuple(shape)), start)
            case _:
                raise flaw
    listed.finish()
    return result
