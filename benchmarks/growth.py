"""How the products' time and memory grow, forward and backward, each in a process of its own."""

import json
import sys
import time

from footprint import in_new_process, peak_bytes


def layer(name, dtype, *sizes):
    """Seconds for a call, the growth of peak memory, and a digest."""
    import numpy as np

    import samebits as sb
    from samebits.arrays import dtypes

    def numbers(*shape):  # Filled from a short cycle, so that no wide copy raises the peak.
        cycle = np.random.default_rng(shape).normal(size=100_003) / 8
        return np.resize(cycle.astype(dtypes.NUMPY[dtype]), shape)

    def call(n, a, b):
        if name == "matmul":
            return sb.matmul, [numbers(n, a), numbers(a, b)], {}
        if name == "conv":
            return sb.conv, [numbers(n, a, b, b), numbers(a, a, 3, 3)], {"padding": 1}
        if name == "attention":
            return sb.attention, [numbers(a, n, b)] * 3, {"causal": True}
        if name == "embedding":
            return sb.embedding, [numbers(a, b), np.arange(n) ** 2 % a], {}
        loss = sb.linear_cross_entropy if name == "linear_cross_entropy" else unfused
        return loss, [numbers(n, a), numbers(b, a), np.arange(n) * 7 % b], {}

    def unfused(x, weight, labels):
        return sb.cross_entropy(sb.linear(x, weight), labels)

    def run(f, arrays, options):
        start = time.perf_counter()
        y, pullback = sb.vjp(f, *arrays, **options)
        results = y, pullback(y)
        return time.perf_counter() - start, results

    run(*call(16, 16, 16))  # Loads the compiler, so that only the arrays count below.
    given, before = call(*sizes), peak_bytes()
    seconds, results = run(*given)
    if seconds < 20:  # Else compiling and planning hardly count.
        del results
        seconds, results = run(*given)
    return seconds, peak_bytes() - before, sb.digest(results)[:8]


ROWS = [
    *(
        (name, dtype, 4096, 768, 50257)
        for dtype in ("float32", "bfloat16")
        for name in ("unfused", "linear_cross_entropy")
    ),
    ("linear_cross_entropy", "float32", 40960, 768, 50257),
    *(("matmul", "float32", n, 768, 3072) for n in (1024, 10240)),
    *(("conv", "float32", n, 64, 56) for n in (8, 80)),
    *(("attention", "float32", n, 2, 64) for n in (4096, 40960)),
    *(("embedding", "float32", n * 4096, n * 50257, 768) for n in (1, 10)),
]


def main():
    print("| Function | Dtype | Sizes | Seconds | Peak MB | Digest |")
    print("|---" * 6 + "|")
    for name, dtype, *sizes in ROWS:
        seconds, peak, digest = in_new_process(layer, name, dtype, *sizes)
        cells = f"{seconds:.3g} | {peak / 1e6:.0f} | {digest}"
        print(f"| {name} | {dtype} | {'x'.join(map(str, sizes))} | {cells} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(json.dumps(layer(*json.loads(sys.argv[2]))))
    else:
        main()
