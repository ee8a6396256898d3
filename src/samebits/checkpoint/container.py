"""The safetensors container: a length, a JSON header, and the tensors' bytes side by side.

The safetensors library is our oracle in the tests, but cannot do this work. It wants all tensors
in memory to write one file, maps a whole file to read one tensor, and gives NumPy no float8.
"""

from __future__ import annotations

import json
import math
import os
import reprlib
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

from samebits.arrays import dtypes
from samebits.checkpoint import elements
from samebits.checkpoint.elements import Form
from samebits.checkpoint.flaws import FileFlaw, corrupted, truncated
from samebits.checkpoint.scanner import Scanner

METADATA = "__metadata__"
MAX_HEADER = 100_000_000
"""The longest header that the safetensors library reads, in bytes."""

_PREFIX = 8
_MAX_AXES = 64  # NumPy's limit.
_DTYPES = {code: name for name, code in elements.CODES.items()}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, as torch.save and numpy.savez write",
    b"\x93NUMPY": "an array of numpy.save",
    b"\x89HDF": "an HDF5 file",
    b"GGUF": "a GGUF file",
    b"\x1f\x8b\x08": "compressed with gzip",
    b"version ": "a Git LFS pointer, which `git lfs pull` replaces by the real file",
    **{bytes([0x80, protocol]): "a pickle" for protocol in range(2, 6)},
    b"{": "JSON, such as the index of a model, whose name must end in .json",
    b"<": "HTML or XML, such as a failed download leaves",
}


class Entry(NamedTuple):
    """A tensor in a file, and where its bytes start."""

    form: Form
    start: int


def encode_header(forms: Mapping[str, Form], metadata: Mapping[str, str]) -> bytes:
    """All that comes before the data, for tensors that follow in the order given."""
    header: dict[str, Any] = {METADATA: dict(metadata)}
    end = 0
    for name, form in forms.items():
        start, end = end, end + form.bits // 8
        code = elements.CODES[form.dtype]
        header[name] = {"dtype": code, "shape": form.shape, "data_offsets": [start, end]}
    text = to_json(header).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER:
        raise ValueError(
            f"The names of {len(forms):,} leaves need a header of {len(text):,} bytes, and "
            f"safetensors allows {MAX_HEADER:,}. Save the tree in parts."
        )
    return len(text).to_bytes(_PREFIX, "little") + text


def read_header(file: BinaryIO) -> tuple[dict[str, Entry], dict[str, str]]:
    """A file's tensors, in the order of their data, and its metadata.

    The tensors are known to fill the rest of the file exactly, so no size in the header can make
    a reader allocate more than the file's length.
    """
    size = os.fstat(file.fileno()).st_size
    length = _header_length(file.read(64), size)
    file.seek(_PREFIX)
    header = Scanner(file.read(length), "its header")
    if header.peek() != "{":
        raise corrupted("its header is not a JSON object")
    found, metadata = {}, {}
    for name in header.members():
        if name == METADATA:
            metadata = _metadata(header)
        else:
            found[name] = _entry(name, header.value(), _PREFIX + length)
    header.finish()

    entries = dict(sorted(found.items(), key=lambda item: (item[1].start, item[1].form.bits)))
    end = _PREFIX + length
    for name, (form, start) in entries.items():
        if start != end:
            raise corrupted(f"the data of {name!r} start at byte {start:,} instead of {end:,}")
        end += form.bits // 8
    if end > size:
        raise truncated(size, end)
    if end < size:
        raise corrupted(f"it has {size:,} bytes but its tensors end at {end:,}")
    return entries, metadata


def is_text(name: str) -> bool:
    """Whether a string has no lone surrogates, and so can be written in UTF-8."""
    return name.isascii() or name.encode(errors="replace").decode() == name


def to_json(value: Any) -> str:
    """JSON without spaces."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _header_length(head: bytes, size: int) -> int:
    length = int.from_bytes(head[:_PREFIX], "little")
    if length > MAX_HEADER or head[_PREFIX:].lstrip()[:1] not in (b"{", b""):
        for magic, kind in _OTHER_FORMATS.items():
            if head.startswith(magic):
                raise FileFlaw(f"is not a safetensors file. It seems to be {kind}.")
        raise FileFlaw(f"is not a safetensors file, or is corrupted: it begins with {head[:12]!r}.")
    if _PREFIX + length > size:
        raise truncated(size, _PREFIX + length)
    return length


def _metadata(header: Scanner) -> dict[str, str]:
    if header.peek() != "{":
        if header.value() is not None:
            raise corrupted("its metadata is not a JSON object")
        return {}
    metadata = {}
    for key in header.members():
        if header.peek() != '"':
            raise corrupted("its metadata holds other things than strings")
        metadata[key] = header.value()
    return metadata


def _entry(name: str, fields: Any, base: int) -> Entry:
    match fields:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [start, end]} if (
            is_text(name)
            and len(shape) <= _MAX_AXES
            and all(type(n) is int and 0 <= n < 2**63 for n in (*shape, start, end))
        ):
            pass
        case _:
            raise corrupted(f"the entry of {name!r} is {reprlib.repr(fields)}")
    if code not in _DTYPES:
        raise FileFlaw(
            f"gives {name!r} the unknown dtype {reprlib.repr(code)}. It is corrupted, or needs a "
            "newer samebits."
        )
    form = Form(_DTYPES[code], tuple(shape))
    # NumPy multiplies out the other axes even of an empty array.
    if math.prod(filter(None, shape)) * dtypes.NUMPY[form.dtype].itemsize >= 2**63:
        raise corrupted(f"{name!r} is {form}, which no array can be")
    if form.bits != 8 * (end - start):
        raise corrupted(f"{name!r} is {form} but has {end - start:,} bytes")
    return Entry(form, base + start)
