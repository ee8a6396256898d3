"""Times rivals in turns, so that a change in the machine's mood hits them all alike."""

import dataclasses
import gc
import statistics
import time
from collections.abc import Callable

PAUSE = 0.02
"""Seconds between turns, for the last rival's worker threads to stop spinning."""


@dataclasses.dataclass
class Race:
    """Our implementation of some work, and a peer's."""

    work: str
    peer_name: str
    ours: Callable[[], object]
    peer: Callable[[], object]
    target: float | None = None
    """The speed that we aim for, as a multiple of the peer's."""
    traffic: int | None = None
    """The bytes that our call must read and write, if memory is what bounds it."""
    turns: int = 21


def median_times(*rivals, turns=21, seconds_a_turn=0.03):
    """The median seconds for one call of each function."""
    repeats = []
    for rival in rivals:
        for _ in range(3):  # Compiles, and touches every page.
            start = time.perf_counter()
            rival()
        repeats.append(max(1, int(seconds_a_turn / (time.perf_counter() - start))))
    gc.collect()
    times = [[] for _ in rivals]
    for _ in range(turns):
        for rival, count, record in zip(rivals, repeats, times, strict=True):
            time.sleep(PAUSE)
            start = time.perf_counter()
            for _ in range(count):
                rival()
            record.append((time.perf_counter() - start) / count)
    return [statistics.median(record) for record in times]
