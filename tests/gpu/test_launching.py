"""The launch code: its checks, its table, and that it never needs the host's attention again."""

import contextlib
import functools
import gc
import linecache
import subprocess
import sys
import types
import uuid
import warnings
import weakref
from typing import NamedTuple

import numpy as np
import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode

import samebits as sb
import samebits.torch
from samebits.arrays import torch_modes
from samebits.arrays.torch import TORCH
from samebits.graph.kernel import Tracer
from samebits.graph.value import convert
from samebits.targets import dispatch
from samebits.targets.eager import Eager
from samebits.targets.program import Program
from samebits.targets.triton import compiler, devices, driver
from samebits.targets.triton.assembly import launches_of
from samebits.targets.triton.devices import target_for
from samebits.targets.triton.driver import Cuda
from samebits.targets.triton.elementwise import MAX_CHUNK
from samebits.targets.triton.interpreter import Interpreted, interpreted
from samebits.targets.triton.stages import word_writer
from samebits.targets.triton.target import Triton

from support import REFERENCE, STOCHASTIC, Backend, assert_same_bits, final, problem

put = Backend("torch", True).put


def test_launches_do_not_grow_with_the_leaves():
    def names(count):
        params, grads = ([torch.zeros(i) for i in range(count)] for _ in range(2))
        opt = sb.adamw(max_grad_norm=1.0)
        state = opt.init(params)
        launched = launches_of(lambda: opt.step(params, grads, state, donate=True))
        return [source.name for source in launched if source.name != "words"]

    assert names(3) == names(100) == ["elements", "elements", "scalars", "scalars", "elements"]


def test_softmax_is_one_launch():
    assert len(launches_of(lambda: sb.softmax(torch.zeros(4, 9)))) == 1


def test_bad_arguments_are_refused_before_any_write(gpu):
    flat, opt = torch.ones(12, device=gpu.device), sb.sgd(momentum=0.9)
    params, grads = {"a": flat[:4], "b": flat[4:8]}, {k: flat[:4].clone() for k in "ab"}
    state = opt.step(params, grads, opt.init(params), donate=True)[1]
    before = sb.digest((flat, state))
    with pytest.raises(ValueError, match="share memory"):  # In a layout that is known by now.
        opt.step(params | {"b": flat[2:6]}, grads, state, donate=True)
    with pytest.raises(ValueError, match="has elements that share memory"):
        opt.step(params | {"b": flat[8].expand(4)}, grads, state, donate=True)
    with pytest.raises(TypeError, match="meta device"):
        opt.step(params, grads | {"b": grads["b"].to("meta")}, state, donate=True)
    grads["b"].untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="storage freed"):
        opt.step(params, grads, state, donate=True)
    assert sb.digest((flat, state)) == before


def test_autograd_hears_of_a_write(gpu):
    w = torch.ones(3, device=gpu.device, requires_grad=True)
    w.grad, loss = torch.ones_like(w), (w * w).sum()
    samebits.torch.SGD([w]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Stamp(NamedTuple):
    """A task that adds bits 24 to 31 of each element's position to it, in place."""

    def label(self, argument):
        return "x"

    def is_watched(self, argument):
        return True

    def build(self, specs):
        t, program = Tracer(), Program(specs)
        t.write("x", convert(convert(t.read("x", "int8"), "int32") + (t.index() >> 24), "int8"))
        program.launch(t.kernel(), {"x": 0})
        return program


class LastPrograms(Interpreted):
    def launcher(self, source, programs):
        text = source.text.replace("tl.program_id(0)", f"(tl.program_id(0) + {programs - 2})")
        return super().launcher(source._replace(text=text), 2)


def test_offsets_have_64_bits(tmp_path, rng):
    size = 2**32 + 3 * 2**24 + MAX_CHUNK + 5
    x = torch.from_numpy(np.memmap(tmp_path / "sparse", np.int8, "w+", shape=size))
    with dispatch.diverted(Triton(LastPrograms())):
        dispatch.run(Stamp(), [x], compiled=True, in_place=True)
    assert x[-MAX_CHUNK - 6 :].tolist() == [0] + [3] * (MAX_CHUNK + 5)

    rows = x[:-1].view(torch.bfloat16).as_strided((2, 8), (2**31 + 8, 1))
    rows.copy_(torch.from_numpy(rng.normal(size=(2, 8))))
    with interpreted():
        assert_same_bits(sb.softmax(rows), sb.softmax(rows, compiled=False))


class Stream(TorchDispatchMode):
    """Stands in for CUDA under the real driver. No tensor can be read, and work can be captured."""

    def __init__(self):
        super().__init__()
        self.graph, self.memory, self.pinned = None, [], 0
        self.loaded = weakref.WeakSet()

    def queue(self, work, *args):
        return work(*args) if self.graph is None else self.graph.append((work, args))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "the host waits for a value"
        if op is torch.ops.aten.copy_.default and self.graph is not None:
            self.queue(op, *args)
            return args[0]
        self.memory.append(op(*args, **kwargs or {}))
        return self.memory[-1]

    def pin(self, tensor):
        assert self.graph is None, "a replay would read the host's memory"
        self.pinned += 1
        return tensor


@pytest.fixture
def stream(monkeypatch):
    stream = Stream()

    class Compiled:
        """As Triton's, it is unloaded when the last reference goes. A graph holds none."""

        def __init__(self, source, capability):
            assert stream.graph is None, "a kernel is loaded during a capture"
            self.source = source
            stream.loaded.add(self)

        def __getitem__(self, grid):
            launch = Interpreted().launcher(self.source, grid[0])
            return lambda *words: stream.queue(run, weakref.ref(self), launch, words)

    def warm_target(device):
        cuda = Cuda(device)
        cuda.warm_up()
        return Triton(cuda)

    def run(kernel, launch, words):
        assert kernel(), "the kernel has been unloaded"
        launch(*words)

    monkeypatch.setattr(compiler, "compile_for", Compiled)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: stream.graph is not None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: stream.pin(tensor))
    monkeypatch.setattr(TORCH, "is_readable", lambda array: False)
    monkeypatch.setattr(devices, "target_for", warm_target)
    monkeypatch.setattr(driver, "_captured", set())
    monkeypatch.setattr(torch_modes, "_UNUSUAL", 0)  # This mode only plays the device.
    monkeypatch.setattr(dispatch, "_target", functools.cache(dispatch._target.__wrapped__))
    with np.errstate(all="ignore"):
        yield stream


def test_a_captured_step_can_be_replayed(stream, rng):
    leaves = {str(i): ((3 * (i < 2),), "bfloat16") for i in range(8)}
    params, _ = problem(rng, leaves, 1)
    gradients = [{k: np.full_like(x, v) for k, x in params.items()} for v in (3, np.inf, 9e4, -5)]
    scales = [1.0, 0.5, 0.3, 0.1]
    options = {"max_grad_norm": 1.0, "loss_scale": sb.LossScale(growth_interval=2), **STOCHASTIC}
    opt, reference = (
        sb.adamw(sb.schedules.linear(0.1, 5, 0.0), **options, compiled=x) for x in (True, False)
    )
    weights, grads, scale = put(params), put(gradients[0]), torch.ones((), dtype=torch.float64)
    state = opt.init(weights)
    with stream:
        opt.step(weights, grads, state, lr_scale=scale, donate=True)
        assert stream.pinned == 1
        stream.graph = []
        opt.step(weights, grads, state, lr_scale=scale, donate=True)
    expected = final(reference, params, gradients[:1], REFERENCE)
    for new, factor in zip(gradients[1:], scales[1:], strict=True):
        assert_same_bits((weights, state), expected)
        torch._foreach_copy_([*grads.values(), scale], [*put(new).values(), put(np.array(factor))])
        for work, args in stream.graph:
            work(*args)
        expected = reference.step(expected[0], new, expected[1], lr_scale=factor)
    assert_same_bits((weights, state), expected)
    assert (expected[1].step, expected[1].skipped) == (3, 1)


def new_kernel():
    """It writes a word to an address, and no other kernel has its text."""
    source = word_writer(1)
    return source._replace(text=f"{source.text}    # {uuid.uuid4()}\n")


def test_only_recent_and_captured_kernels_stay_loaded(stream):
    cuda, memory = Cuda(torch.device("cpu")), torch.zeros(17, dtype=torch.int64)
    cuda.warm_up()
    launch = cuda.launcher(new_kernel(), 1)

    def crowd_out():
        for _ in range(600):
            cuda.launcher(new_kernel(), 1)
        return len(stream.loaded)

    loaded = crowd_out()
    graph = stream.graph = []
    cuda.upload(np.arange(16), memory)
    launch(memory[16:].data_ptr(), 16)
    stream.graph = launch = None
    assert crowd_out() == loaded
    cuda = None
    gc.collect()
    for work, args in graph:
        work(*args)
    assert memory.tolist() == list(range(17))
    assert len(stream.loaded) == 2


@pytest.mark.parametrize("interpret", [True, False])
def test_neither_the_text_nor_the_function_of_a_kernel_piles_up(interpret, monkeypatch):
    monkeypatch.setattr(triton, "compile", lambda *args, **options: None)
    memory = torch.zeros((), dtype=torch.int64)

    def kept_after(count):
        for _ in range(count):
            if interpret:
                Interpreted().launcher(new_kernel(), 1)(memory.data_ptr(), 1)
            else:
                compiler.compile_for(new_kernel(), 90)
        gc.collect()
        functions = [x for x in gc.get_objects() if type(x) is types.FunctionType]
        return len(linecache.cache), sum(x.__name__ == "words" for x in functions)

    assert kept_after(2) == kept_after(7)


def test_nothing_waits_for_the_device(stream, rng):
    x, labels = rng.normal(size=(3, 5)).astype(np.float32), np.array([0, 4, -100])
    w, given, smoothing = put(x).requires_grad_(), put(labels), torch.tensor(0.25)
    opt = samebits.torch.SGD([w], lr=torch.tensor(0.5))
    w.grad = torch.zeros_like(w)
    opt.step()  # The first step makes the state.
    with stream:
        loss = sb.cross_entropy(w, given, label_smoothing=smoothing)
        loss.backward()
        opt.step()
    expected, grad = sb.cross_entropy_and_grad(x, labels, label_smoothing=0.25)
    assert_same_bits([loss, w], [expected, x - np.float32(0.5) * grad])


def _fail(*args):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("device", "spoil", "message"),
    [
        ("mps", lambda patch: None, "has not been checked"),
        ("cuda:0", lambda patch: patch.setattr(torch.version, "hip", "7"), "has not been checked"),
        (
            "cuda:0",
            lambda patch: patch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5)),
            "compute capability 8.0",
        ),
        (
            "cuda:0",
            lambda patch: patch.setitem(sys.modules, compiler.__name__, None),
            "pip install triton",
        ),
        ("cuda:0", lambda patch: patch.setattr(compiler, "compile_for", _fail), "C compiler"),
    ],
    ids=["mps", "rocm", "turing", "no-triton", "no-compiler"],
)
def test_other_devices_warn_once_and_run_eager(monkeypatch, device, spoil, message):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    spoil(monkeypatch)
    choose = functools.cache(dispatch._target.__wrapped__)
    with pytest.warns(RuntimeWarning, match=message):
        assert isinstance(choose(TORCH, True, torch.device(device)), Eager)
    with warnings.catch_warnings(action="error"):
        for compiled in (True, False):
            assert isinstance(choose(TORCH, compiled, torch.device(device)), Eager)


def test_each_gpu_gets_the_triton_target(stream, monkeypatch):
    monkeypatch.setattr(devices, "target_for", target_for)
    for index in (0, 1):
        device = torch.device("cuda", index)
        assert dispatch._target(TORCH, True, device).driver.device == device


@pytest.mark.full
def test_the_target_does_not_import_triton_until_it_has_a_gpu():
    code = "import sys, samebits.targets.triton.devices; sys.exit('triton' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
