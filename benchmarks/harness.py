"""Times rivals in turns, so that a change in the machine's mood hits them all alike."""

import concurrent.futures
import ctypes
import dataclasses
import gc
import os
import statistics
import sys
import time
from collections.abc import Callable

PAUSE = 0.02
"""Seconds between turns, for the last rival's worker threads to stop spinning."""

DEVICE = os.environ.get("BENCHMARK_DEVICE", "cpu")
GRAPHS = os.environ.get("BENCHMARK_GRAPHS") == "1"
"""Whether CUDA graphs of the calls are timed, which leaves out all the work of the host."""
CALLS_A_GRAPH = 10
"""So many that launching the graph takes less time than the shortest kernels."""


@dataclasses.dataclass
class Race:
    """Our implementation of some work, and its peers' by name. The fastest of them counts."""

    work: str
    ours: Callable[[], object]
    peers: dict[str, Callable[[], object]]
    target: float | None = None
    """The speed that we aim for on a CPU, as a multiple of the peer's."""
    traffic: int | None = None
    """The bytes that our call must read and write, if memory is what bounds it."""
    turns: int = 15
    before: Callable[[], object] | None = None
    """What runs, untimed, right before each call."""
    can_be_captured: bool = True
    flops: int | None = None
    """The operations of our call, if arithmetic is what bounds it."""


def now():
    """The time once the device has caught up."""
    if DEVICE != "cpu":
        sys.modules["torch"].accelerator.synchronize()
    return time.perf_counter()


def median_times(*rivals, turns=15, before=None, seconds_a_turn=0.03):
    """The median seconds for one call of each function."""
    repeats = []
    for rival in rivals:
        for _ in range(3):  # Compiles, and touches every page.
            start = now()
            rival()
        repeats.append(1 if before else max(1, int(seconds_a_turn / (now() - start))))
    gc.collect()
    times = [[] for _ in rivals]
    for _ in range(turns):
        for rival, count, record in zip(rivals, repeats, times, strict=True):
            time.sleep(PAUSE)
            if before:
                before()
            start = now()
            for _ in range(count):
                rival()
            record.append((now() - start) / count)
    return [statistics.median(record) for record in times]


def replay_times(*rivals, turns):
    """As `median_times`, from CUDA graphs. The current stream must not be the default one."""
    import torch

    graphs = [torch.cuda.CUDAGraph() for _ in rivals]
    for rival, graph in zip(rivals, graphs, strict=True):
        for _ in range(3):
            rival()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            for _ in range(CALLS_A_GRAPH):
                rival()
    times = median_times(*(graph.replay for graph in graphs), turns=turns)
    return [seconds / CALLS_A_GRAPH for seconds in times]


def peak(threads):
    """The CPU's float32 operations a second, in multiply-adds that wait for nothing."""
    from samebits.targets.llvm import ir
    from samebits.targets.machine import host

    f, chains, turns = ir.Routine("peak", {"numbers": "ptr"}), host().registers * 3 // 4, 1 << 22
    places = [f.at(f.parameters[0], i, 4 * host().lanes) for i in range(chains + 1)]
    x, *sums = (f.variable(f.load(place, "float", host().lanes)) for place in places)
    with f.loop(ir.literal(0), ir.literal(turns)):
        for total in sums:
            total.set(f.intrinsic("fma", x.get(), x.get(), total.get()))
    for total, place in zip(sums, places, strict=False):
        f.store(total.get(), place)
    code = host().compile(ir.module(f))
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address("peak"))
    zeros = [ctypes.create_string_buffer(4096) for _ in range(threads)]
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        (seconds,) = median_times(lambda: list(pool.map(run, zeros)))
    return 2 * threads * turns * chains * host().lanes / seconds


def bandwidth():
    """Bytes a second, read and written, of the fastest of some plain passes over 1 GiB."""
    import torch

    a, b = torch.ones(2, 2**27, device=DEVICE)
    passes = {lambda: a.mul_(1): 2, lambda: a.add_(b): 3, lambda: a.copy_(b): 2}
    times = median_times(*passes, turns=7)
    return max(n * a.nbytes / seconds for n, seconds in zip(passes.values(), times, strict=True))
