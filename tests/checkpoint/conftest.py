import json

import pytest


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.fixture
def forge(tmp_path):
    """Writes a file from a header, given as an object or as bytes, and its data."""

    def write(header, data=b"", name="forged.safetensors"):
        text = header if isinstance(header, bytes) else json.dumps(header).encode()
        (tmp_path / name).write_bytes(len(text).to_bytes(8, "little") + text + data)
        return tmp_path / name

    return write
