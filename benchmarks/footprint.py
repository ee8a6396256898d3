"""Start-up time, and how time and memory grow. Each row is measured in a process of its own.

With the argument `models`, it measures the peak memory of whole models under `reproducible`.
With `first`, it measures their first step, compilation included.
With `flax`, it measures how long a training step takes to compile under JAX's, and its peak memory.
"""

import json
import os
import random
import resource
import statistics
import subprocess
import sys
import time


def in_new_process(function, *args, **environment):
    command = [sys.executable, sys.argv[0], function.__name__, json.dumps(args)]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def start_up():
    start = time.perf_counter()
    import samebits as sb

    imported = time.perf_counter()
    import ml_dtypes
    import numpy as np

    weight, opt, ready = np.ones(1000, ml_dtypes.bfloat16), sb.adamw(), time.perf_counter()
    opt.step(weight, weight, opt.init(weight))
    return imported - start, ready - imported, time.perf_counter() - ready


def growth(count, size, storage):
    """Seconds for the first step and for a later one, and peak bytes, in backward and step."""
    import torch

    import samebits.torch

    def run(count, size):
        params = [torch.ones(size, dtype=torch.bfloat16, requires_grad=True) for _ in range(count)]
        opt, times = samebits.torch.AdamW(params, **storage), []
        for _ in range(10):
            opt.zero_grad()
            sum(p.sum() for p in params).backward()
            start = time.perf_counter()
            opt.step()
            times.append(time.perf_counter() - start)
        return times[0], statistics.median(times[1:])

    run(5, 32)  # Loads all code, so that only the tensors count below.
    before = peak_bytes()
    return *run(count, size), peak_bytes() - before


def missing_gradients():
    """Peak bytes after steps with a new pattern each, and their time over a whole step's."""
    import torch

    import samebits.torch

    params = [torch.ones(256) for _ in range(300)]
    opt, rng, peaks, times = samebits.torch.AdamW(params), random.Random(0), {}, ([], [])
    for step in range(1, 2001):
        for share, record in zip((0.1, 0), times, strict=True):
            for p in params:
                p.grad = None if rng.random() < share else torch.ones(256)
            start = time.perf_counter()
            opt.step()
            record.append(time.perf_counter() - start)
        if step in (20, 200, 2000):
            peaks[step] = peak_bytes()
    return peaks, statistics.mean(times[0][20:]) / statistics.mean(times[1][20:])


def model_peak(work, is_ours):
    from suites import models

    run = models.rival(work, is_ours)
    for _ in range(4):
        run()
    return peak_bytes()


def model_names():
    from suites import models

    return list(models.WORK)


def whole_models():
    """The median of three, since what the allocator keeps varies from run to run."""
    print("| Work | Peak MB under the scope | With stock torch | Ratio, aim 1.15 |")
    print("|---" * 4 + "|")
    for work in in_new_process(model_names):  # A process starts with the peak of its parent.
        peaks = [[in_new_process(model_peak, work, x) for x in (True, False)] for _ in range(3)]
        ours, stock = map(statistics.median, zip(*peaks, strict=True))
        print(f"| {work} | {ours / 1e6:.0f} | {stock / 1e6:.0f} | {ours / stock:.2f} |", flush=True)


def first_step(is_ours):
    """Seconds for the first step of distilgpt2, with our imports and compilation."""
    from suites import models

    step, start = models.rival(next(iter(models.WORK)), is_ours=False), time.perf_counter()
    if is_ours:
        from samebits.torch import reproducible

        step = reproducible()(step)
    step()
    return time.perf_counter() - start


def first_steps():
    turns = [[in_new_process(first_step, x) for x in (True, False)] for _ in range(5)]
    ours, stock = map(statistics.median, zip(*turns, strict=True))
    print(f"The first step: {ours:.1f} s against {stock:.1f} s, {ours - stock:.1f} s more, aim 3")


def flax_start(is_ours):
    from suites import flax

    run, seconds = flax.compiled(is_ours)
    run()
    return seconds, peak_bytes()


def flax_step():
    turns = [[in_new_process(flax_start, x) for x in (True, False)] for _ in range(5)]
    for i, (label, unit) in enumerate([("Seconds to compile, aim 3", 1), ("Peak MB", 1e6)]):
        ours, stock = (
            statistics.median(x[i] for x in own) / unit for own in zip(*turns, strict=True)
        )
        print(f"{label}: {ours:.4g} against stock JAX's {stock:.4g}, {ours / stock:.2f} times")


def main():
    columns = zip(*(in_new_process(start_up) for _ in range(7)), strict=True)
    labels = "import samebits, with NumPy", "import ml_dtypes", "First step, with compilation"
    for label, times in zip(labels, columns, strict=True):
        print(f"{label}: {statistics.median(times):.2f} s\n")
    peaks, ratio = in_new_process(missing_gradients)
    memory = ", ".join(f"{peak / 1e6:.1f} MB after {step} steps" for step, peak in peaks.items())
    print(f"300 tensors, a new tenth without a gradient: {memory}; {ratio:.2f} of a whole step\n")
    print("| Tensors | Parameters | Storage | First step, ms | Step, ms | Peak MB | Bytes each |")
    print("|---" * 7 + "|")
    seven = {"weights": "master24", "moments": "int8"}
    storages = {
        "14 bytes": {},
        "10 bytes": {"weights": "kahan", "moments": "bfloat16"},
        "8 bytes": {"weights": "stochastic", "moments": "bfloat16"},
        "7 bytes": seven,
        "7 bytes, released": seven | {"release_gradients": True},
        "7 bytes, released and unmapped": seven | {"release_gradients": True},
    }
    rows = [(n, 256, "8 bytes") for n in (1000, 3000, 10_000)]
    rows += [(n, 10**6, "8 bytes") for n in (32, 100)] + [(320, 10**6, name) for name in storages]
    for count, size, name in rows:
        # glibc would keep a freed gradient's pages, unless told to map large blocks one by one.
        environment = {"MALLOC_MMAP_THRESHOLD_": "131072"} if "unmapped" in name else {}
        first, later, peak = in_new_process(growth, count, size, storages[name], **environment)
        times = "| " if "released" in name else f"{first * 1e3:.0f} | {later * 1e3:.3g}"
        memory = f"{peak / 1e6:.0f} | {peak / count / size:.2f}"
        print(f"| {count:,} | {count * size:,} | {name} | {times} | {memory} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
    elif sys.argv[1:] == ["models"]:
        whole_models()
    elif sys.argv[1:] == ["first"]:
        first_steps()
    elif sys.argv[1:] == ["flax"]:
        flax_step()
    else:
        main()
