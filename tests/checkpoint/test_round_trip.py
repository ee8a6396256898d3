"""What `save` writes, `load` gives back, and other readers and writers agree."""

import collections
import json
import subprocess
import sys
import tracemalloc
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch

import samebits as sb
from samebits.arrays import dtypes, trees
from samebits.arrays.finding import library_of
from samebits.checkpoint import elements, saving

from support import (
    BF16,
    JAXES,
    LIBRARIES,
    NATIVE,
    STORAGES,
    Backend,
    assert_same_bits,
    final,
    host,
    label,
    problem,
    sharding,
)

FORMAT_1 = Path(__file__).parent / "data" / "format1.safetensors"
SHAPES = [(), (0,), (3, 0, 2), (5, 7)]
TORCH = Backend("torch", True)


def patterns(rng, shape, dtype):
    """Random bits, and so NaNs with payloads and subnormals too."""
    kind = dtypes.NUMPY[dtype]
    data = rng.integers(2 if dtype == "bool" else 256, size=(*shape, kind.itemsize), dtype=np.uint8)
    return data.view(kind).reshape(shape)


def raw(tree):
    """Unlike `assert_same_bits`, this tells NaNs apart."""
    leaves, structure = trees.flatten(tree)
    hosts = dict(zip(structure.names, map(host, leaves), strict=True))
    return {name: (x.dtype, x.shape, x.tobytes()) for name, x in hosts.items()}


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_dtype_and_shape_keeps_its_bits(library, rng, path):
    backend = Backend(library, False)
    kinds = filter(backend.has, dtypes.NAMES)
    tree = {dtype: [patterns(rng, shape, dtype) for shape in SHAPES] for dtype in kinds}
    tree["signalling"] = np.array([0x7F800001, 0xFFC12345, 1], np.uint32).view(np.float32)
    sb.save(path, tree)
    from_numpy = path.read_bytes()
    with jax.enable_x64(True):
        sb.save(path, backend.put(tree))
        loaded = sb.load(path, like=backend.put(jax.tree.map(np.zeros_like, tree)))
    assert path.read_bytes() == from_numpy
    assert raw(loaded) == raw(sb.load(path)) == raw(tree)
    assert {library_of(x, "") for x in trees.flatten(loaded)[0]} == {LIBRARIES[library]}


@pytest.mark.parametrize("dtype", elements.EIGHT_BITS)
def test_float8_moves_between_libraries(dtype, path):
    data = np.arange(256, dtype=np.uint8)
    tensor = torch.from_numpy(data).view(getattr(torch, dtype))
    safetensors.torch.save_file({"x": tensor}, path)
    array = sb.load(path, like={"x": jax.ShapeDtypeStruct((256,), dtype)})["x"]
    np.testing.assert_array_equal(np.asarray(array).astype(np.float32), tensor.float().numpy())
    sb.save(path, {"x": array})
    for back in sb.load(path, like={"x": tensor})["x"], safetensors.torch.load_file(path)["x"]:
        assert (back.dtype, back.view(torch.uint8).tolist()) == (tensor.dtype, data.tolist())
    assert sb.digest(tensor) == sb.digest(array)
    digests = {sb.digest(x) for x in np.asarray(array)}
    assert len(digests) == 256 - max(int(tensor.float().isnan().sum()) - 1, 0)


def test_views_are_saved_by_value(path):
    x = torch.arange(12.0).reshape(3, 4)
    z = torch.complex(x, x + 1)
    tree = {
        "transposed": x.bfloat16().T,
        "strided": x[::2, 1::2],
        "expanded": x[:1].expand(2, 4),
        "tied": [x, x],
        "conjugate": z.conj(),
        "negated": z.conj().imag,
        "parameter": torch.nn.Parameter(x),
        "reversed": x.numpy()[::-1],
        "one_of_many": x.numpy()[:1, 1],
    }
    sb.save(path, tree)
    loaded = sb.load(path, like=tree)
    assert_same_bits(loaded, tree)
    assert loaded["conjugate"][0, 0] == -1j
    assert loaded["reversed"].flags.writeable


def test_containers_numbers_and_keys_come_back_as_they_were(path):
    Pair = collections.namedtuple("Pair", "left right")

    def tree(n):
        return {
            "ordered": collections.OrderedDict(z=np.full(2, n), a=None),
            "pair": Pair(np.float32(n), ()),
            "numbers": [n, n / 3, n * 1j, n > 0, -(2**63) * n],
            "variable": sb.Variable(torch.full((2,), n), autocast=False),
            "keys": [jax.random.key(n), jax.random.split(jax.random.key(n, impl="rbg"), 3)],
            'größe "\n': {7: np.array(n)},
        }

    sb.save(path, tree(1))
    loaded = sb.load(path, like=tree(0))
    assert sb.digest(loaded) == sb.digest(sb.load(path)) == sb.digest(tree(1))
    for key in loaded:
        assert repr(loaded[key]) == repr(tree(1)[key])


@pytest.mark.parametrize("tree", [{}, np.arange(3)], ids=["empty", "bare"])
def test_the_smallest_trees(tree, path):
    sb.save(str(path), tree)
    assert repr(sb.load(path, like=tree)) == repr(tree)


def test_a_python_count_takes_the_int32_that_jit_made_of_it(path):
    sb.save(path, jax.jit(lambda step: step + 1)(0))
    assert repr(sb.load(path, like=0)) == "1"
    with pytest.raises(ValueError, match=r"as int32\[\] instead of float64\[\]"):
        sb.load(path, like=0.0)


def resume(storage, first, second, rng, path):
    opt = sb.adamw(
        sb.schedules.cosine(1e-2, 6, stop_lr=0.0),
        loss_scale=sb.LossScale(4.0, 2),
        accumulate=2,
        **storage,
    )
    plateau = sb.plateau(patience=1)
    leaves = {"w": ((5, 67), "bfloat16"), "b": ((3,), "float32")}
    params = problem(rng, leaves, 1)[0]
    grads = [{k: rng.normal(size=x.shape).astype(x.dtype) for k, x in params.items()}] * 10
    watch = plateau.update(plateau.update(plateau.init(), 1.0), 2.0)
    sb.save(path, (*final(opt, params, grads[:5], first), first.put(watch)))

    fresh = second.put(params)
    fresh, state, loaded = sb.load(path, like=(fresh, opt.init(fresh), second.put(plateau.init())))
    for g in grads[5:]:
        fresh, state = opt.step(fresh, second.put(g), state, donate=True)
    assert_same_bits((fresh, state, loaded), (*final(opt, params, grads), watch))
    assert (int(state.step), float(state.loss_scale)) == (5, 16.0)
    assert isinstance(loaded, sb.PlateauState)


@pytest.mark.parametrize(("first", "second"), [(TORCH, JAXES[1]), (JAXES[1], TORCH)], ids=str)
def test_a_run_resumes_in_the_middle_of_a_window(first, second, rng, path):
    resume({"weights": "stochastic", "moments": "bfloat16"}, first, second, rng, path)


@pytest.mark.full
@pytest.mark.parametrize("storage", STORAGES, ids=label)
@pytest.mark.parametrize("second", [NATIVE, *JAXES[1:]], ids=str)
def test_every_storage_resumes(storage, second, rng, path):
    resume(storage, TORCH, second, rng, path)


@pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
@pytest.mark.parametrize("abstract", [False, True], ids=["concrete", "abstract"])
def test_like_gives_the_sharding(explicit, abstract, path):
    x = np.arange(32.0).reshape(4, 8).astype(BF16)
    keys = jax.random.split(jax.random.key(0), 4)
    tree = {"split": x, "copied": np.int32(3), "third": x, "keys": keys}
    sb.save(path, jax.device_put(tree, dict.fromkeys(tree, sharding("x")) | {"copied": sharding()}))
    places = {
        "split": sharding(None, "x", devices=2, explicit=explicit),
        "copied": sharding(explicit=explicit),
        "third": jax.sharding.SingleDeviceSharding(jax.devices()[2]),
        "keys": sharding("x", devices=2, explicit=explicit),
    }
    like = jax.device_put(tree, places)
    if abstract:
        like = {
            k: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=places[k]) for k, x in like.items()
        }
    loaded = sb.load(path, like=like)
    assert {name: x.sharding for name, x in loaded.items()} == places
    assert sb.digest(loaded) == sb.digest(tree)


def test_an_uncommitted_array_can_still_join_sharded_ones(path):
    tree = [jnp.ones(()), jax.device_put(np.ones(4, np.float32), sharding("x"))]
    sb.save(path, tree)
    assert jax.jit(jnp.add)(*sb.load(path, like=tree)).tolist() == [2] * 4


def test_a_donated_tree_serves_as_like_but_cannot_be_saved(path):
    x = jnp.arange(3.0)
    sb.save(path, x)
    x.delete()
    with pytest.raises(ValueError, match="'0' has been donated or deleted"):
        sb.save(path, x)
    assert sb.load(path, like=x).tolist() == [0, 1, 2]


@pytest.mark.parametrize("kind", ["transposed", "sharded"])
def test_saving_holds_one_tensor_at_a_time(kind, path, monkeypatch):
    monkeypatch.setattr(saving, "PIECE", 100_001)
    x = np.ones((512, 1024), np.float32)
    tree = [x.T if kind == "transposed" else jax.device_put(x, sharding("x")) for _ in range(8)]
    tracemalloc.start()
    try:
        sb.save(path, tree)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert x.nbytes <= peak < 1.5 * x.nbytes
    assert sb.digest(sb.load(path)) == sb.digest(tree)


def test_the_safetensors_library_reads_ours_and_we_read_its(rng, path):
    tree = {d: patterns(rng, (3, 5), d) for d in dtypes.NAMES} | {"empty": np.ones((0, 2))}
    sb.save(path, tree)
    theirs = safetensors.torch.load(path.read_bytes())
    pairs = tree | {"complex128": tree["complex128"].view(np.float64).reshape(3, 5, 2)}
    assert raw(theirs) == raw(pairs)

    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    safetensors.torch.save_file(theirs, path, metadata)  # In its own order, with our checksums.
    assert raw(sb.load(path)) == raw(tree)
    safetensors.torch.save_file(theirs, path, {"format": "pt"})
    assert raw(sb.load(path)) == raw(pairs)


def format_1_tree():
    return {
        "params": {"w": np.array([[1.0, -2.5], [0.125, np.inf]], BF16), "z": np.array([1 - 2j])},
        "state": (np.array(7, np.int32), np.array([True, False, True]), np.zeros((0, 3), "f2")),
        "größe": 0.5,
    }


def assert_is_format_1(path):
    """The released file, byte for byte, but for one more key and the padding."""
    (old, data), (new, written) = (
        (x[8 : (start := 8 + int.from_bytes(x[:8], "little"))].rstrip(), x[start:])
        for x in (FORMAT_1.read_bytes(), path.read_bytes())
    )
    assert (new, written) == (old.replace(b'__":{', b'__":{"format":"pt",'), data)


def test_format_1_is_still_read_and_written(path):
    assert sb.digest(sb.load(FORMAT_1, like=format_1_tree())) == sb.digest(format_1_tree())
    sb.save(path, format_1_tree())
    assert_is_format_1(path)


def test_format_1_is_as_documented():
    data = FORMAT_1.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    metadata = header.pop("__metadata__")
    assert (metadata["samebits.format"], metadata["samebits.complex128"]) == ("1", '["params.z"]')
    for name, x in sb.load(FORMAT_1).items():
        begin, end = (start + offset for offset in header[name]["data_offsets"])
        assert begin % min(x.itemsize, 8) == 0
        description = "\0".join([name, x.dtype.name, ",".join(map(str, x.shape)), ""])
        checksum = zlib.crc32(description.encode() + data[begin:end])
        assert json.loads(metadata["samebits.crc32"])[name] == f"{checksum:08x}"


def test_numpy_alone_is_enough(path):
    code = (
        "import sys, samebits as sb; sb.save(sys.argv[2], sb.load(sys.argv[1]));"
        "assert not {'torch', 'jax'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, FORMAT_1, path], check=True)
    assert_is_format_1(path)
