"""Whatever stops a `save`, the last file stays whole."""

import errno
import os
import resource
import signal
import stat
import subprocess
import sys
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import samebits as sb
from samebits.arrays import dtypes
from samebits.checkpoint import elements
from samebits.checkpoint.reader import reading

NEW = [np.full(1 << 16, i, np.int32) for i in range(4)]


@pytest.fixture
def kept(path):
    """The path of a checkpoint that the test must leave as it is, with nothing beside it."""
    sb.save(path, {"old": np.arange(5)})
    before = path.read_bytes()
    yield path
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, [path.name])


STALLING = """
import sys, numpy as np, samebits as sb

class Stalls:
    dtype, shape = np.dtype("int32"), (1,)
    is_checksummed = False
    def __array_namespace__(self, api_version=None):
        return np
    def __dlpack__(self, **_):
        if self.is_checksummed:
            print("halfway", flush=True)
            sys.stdin.read()
        self.is_checksummed = True
        return np.ones(1, np.int32).__dlpack__()

sb.save(sys.argv[1], [np.ones(1 << 20, np.int32), Stalls()])
"""


def test_a_killed_process(kept):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", STALLING, kept], **pipes) as child:
        assert child.stdout.readline() == b"halfway\n"
        child.kill()
    assert child.returncode == -signal.SIGKILL
    (partial,) = kept.parent.glob(".run.safetensors.*.partial")
    assert partial.stat().st_size > 1 << 22
    with pytest.raises(ValueError, match="is not a safetensors file"):
        sb.load(partial)
    partial.unlink()


def after_checksumming(monkeypatch, array, count, action):
    """Acts as another thread might, once the array's present bytes have been read `count` times."""
    crc32, wanted, seen = zlib.crc32, np.asarray(array).tobytes(), []

    def watched(data, *start):
        checksum = crc32(data, *start)
        if bytes(data) == wanted:
            seen.append(checksum)
            if len(seen) == count:
                action()
        return checksum

    monkeypatch.setattr(zlib, "crc32", watched)
    return seen


@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize("moment", "ab", ids=["between the leaves", "after both"])
def test_a_step_during_a_save(library, moment, kept, monkeypatch):
    tree = {"a": library.ones(4), "b": library.zeros(4)}

    def step():
        tree["a"] += 2
        tree["b"] += 2

    after_checksumming(monkeypatch, tree[moment], 1, step)
    with pytest.raises(RuntimeError, match=r"'a' changed while .* save the copy"):
        sb.save(kept, tree)


def test_a_step_between_the_last_checksum_and_the_write(path, monkeypatch):
    x = np.ones(4)
    after_checksumming(monkeypatch, x, 2, lambda: x.fill(2))
    sb.save(path, x)
    assert x.tolist() == [2] * 4
    assert sb.load(path, like=x).tolist() == [1] * 4


def test_a_donation_during_a_save(kept, monkeypatch):
    tree = {"a": jnp.ones(4), "b": jnp.zeros(4)}
    after_checksumming(monkeypatch, tree["a"], 1, tree["b"].delete)
    with pytest.raises(RuntimeError, match=r"'b' changed while .* save the copy"):
        sb.save(kept, tree)


def test_a_jax_leaf_is_read_once(path, monkeypatch):
    x = jnp.ones(4)
    seen = after_checksumming(monkeypatch, x, 0, None)
    sb.save(path, x)
    assert len(seen) == 1


def test_a_disk_that_takes_no_more(kept):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, limits[1]))
    try:
        with pytest.raises(OSError, match="so nothing was saved") as caught:
            sb.save(kept, NEW)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(kept))


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_full_disk_that_shows_only_at_the_end(call, kept, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, call, full)
    with pytest.raises(OSError, match="No space left on device, so nothing was saved"):
        sb.save(kept, NEW)


def test_an_interrupt(kept, monkeypatch):
    monkeypatch.setattr(elements, "to_bytes", lambda _: signal.raise_signal(signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            sb.save(kept, NEW)
    finally:
        signal.signal(signal.SIGINT, previous)


def test_the_data_reach_the_disk_before_the_name_and_the_name_before_the_return(path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd), path.exists())))
    sb.save(path, NEW)
    (file, early), (folder, late) = synced
    assert (file.st_ino, file.st_size, early) == (path.stat().st_ino, path.stat().st_size, False)
    assert (folder.st_ino, late) == (path.parent.stat().st_ino, True)


def test_a_reader_keeps_the_file_that_it_opened(path):
    sb.save(path, NEW)
    with reading(path) as file:
        sb.save(path, NEW[::-1])
        assert file.tensor("3")[0] == 3


def test_links_permissions_and_long_names_are_respected(tmp_path):
    target, link, plain = tmp_path / ("é" * 127), tmp_path / "latest", tmp_path / "plain"
    link.symlink_to(target.name)
    sb.save(link, 1)
    plain.touch()
    assert target.stat().st_mode == plain.stat().st_mode
    target.chmod(0o600)
    sb.save(link, 2)
    assert link.is_symlink()
    assert (sb.load(target, like=0), stat.S_IMODE(target.stat().st_mode)) == (2, 0o600)


@pytest.mark.parametrize(
    ("mode", "allowed"), [(0o444, True), (0o644, False)], ids=["root", "other"]
)
def test_a_read_only_file(mode, allowed, kept, monkeypatch):
    kept.chmod(mode)
    monkeypatch.setattr(os, "access", lambda *_: allowed)
    with pytest.raises(PermissionError, match=r"read-only.*Make it writable.*run\.safetensors"):
        sb.save(kept, NEW)


def test_bad_paths(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in tmp_path, tmp_path / "pipe", f"{tmp_path}/new/", "":
        with pytest.raises(ValueError, match="Give the path of a file"):
            sb.save(path, NEW)
    with pytest.raises(FileNotFoundError, match=r"nothing was saved: '.*nowhere/run'"):
        sb.save(tmp_path / "nowhere" / "run", NEW)
    with pytest.raises(TypeError, match=r"got a list\. It is the first argument"):
        sb.save(NEW, tmp_path / "run")  # The order of torch.save.
    assert os.listdir(tmp_path) == ["pipe"]


@pytest.mark.parametrize(
    ("tree", "error", "message"),
    [
        ({"a": "text"}, TypeError, "'a' is a str, not an array or a number"),
        ({"a": np.array([None])}, TypeError, "'a' has dtype object"),
        ({"a": np.ones(1, ">f4")}, TypeError, "'a' has dtype >f4"),
        ({"a": np.ones(2, dtypes.NUMPY["float4_e2m1fn"])}, TypeError, "has dtype float4"),
        ({"a": np.ma.ones(1)}, TypeError, "'a' is a masked array"),
        ({"a": torch.ones(1).to_sparse()}, TypeError, "'a' is a sparse"),
        ({"a": torch.ones(1, device="meta")}, TypeError, "'a' is on the meta device"),
        ({"a": jax.ShapeDtypeStruct((), "int8")}, ValueError, "'a' is a ShapeDtypeStruct"),
        ({"a": 2**63}, ValueError, "'a' does not fit in int64"),
        ({"a": {"b": 1}, "a.b": 2}, ValueError, "2 leaves are named 'a.b'"),
        ({"__metadata__": 1}, ValueError, "named '__metadata__'. Rename"),
        ({"\udc80": 1}, ValueError, r"named '\\udc80'. Rename"),
    ],
)
def test_bad_leaves(tree, error, message, kept):
    with pytest.raises(error, match=message):
        sb.save(kept, tree)


def test_a_header_too_long_for_other_readers(kept, monkeypatch):
    monkeypatch.setattr("samebits.checkpoint.container.MAX_HEADER", 200)
    with pytest.raises(ValueError, match="Save the tree in parts"):
        sb.save(kept, NEW)


def test_a_traced_leaf(kept):
    with pytest.raises(TypeError, match="is traced and has no values yet"):
        jax.jit(lambda x: sb.save(kept, x))(1.0)


def test_a_dtensor(kept, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        tree = {
            "old": distribute_tensor(torch.arange(5), init_device_mesh("cpu", (1,)), [Shard(0)])
        }
        for call in sb.save, sb.load:
            with pytest.raises(TypeError, match=r"full_tensor\(\), or use torch.distributed.check"):
                call(kept, tree)
        sb.save(kept, {"old": tree["old"].full_tensor()})
    finally:
        dist.destroy_process_group()
