"""Products, rules that see a whole tensor and the scope, under threads, forks, signals and time."""

import concurrent.futures

import pytest
import torch

import samebits as sb
from samebits.torch import reproducible

import kernel_cache
from support import run_script

WORK = f"""
        {kernel_cache.PRELUDE}
        def work(x):
            y, pullback = sb.vjp(sb.attention, x[None], x[None], x[None], causal=True)
            z = sb.conv(x.T[None], x[:9, :, None], padding=1)
            rows = sb.embedding(x, np.arange(300) % len(x))
            opt = sb.muon()
            return sb.digest([pullback(y), z, rows, opt.step(x, x, opt.init(x))[0]])
        x = np.random.default_rng(0).normal(size=(200, 96)).astype(np.float32)
"""


def test_several_threads_use_the_scope_at_once():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(4, 1, 2, 100, 64, generator=generator)

    @reproducible()
    def work(x):
        for _ in range(20):
            x = torch.nn.functional.scaled_dot_product_attention(x, x.sin(), x @ x[..., :64, :])
            x = x * x.pow(2).mean(-1, keepdim=True).rsqrt()
        assert x.isfinite().all()
        return sb.digest(x)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, inputs)) == list(map(work, inputs))


def test_threads_and_a_forked_child_get_the_parents_bits():
    code = """
        import concurrent.futures, os
        print(work(x), flush=True)
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            print(*pool.map(work, [x] * 6), flush=True)
        if os.fork() == 0:
            print(work(x), flush=True)
            os._exit(0)
        os.wait()
    """
    digests = run_script(WORK + code, OMP_NUM_THREADS="3")
    assert digests == digests[:1] * 8


def test_signals_leave_whole_steps_and_working_kernels(full):
    code = f"""
        import random, signal
        expected, opt = work(x), sb.muon()
        weight, state = x.copy(), opt.init(x)
        opt.step(weight, x, state, donate=True)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for turn in range({2000 if full else 60}):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 5e-3))
                while True:
                    work(x) if turn % 2 else opt.step(weight, x, state, donate=True)
            except KeyboardInterrupt:
                pass
        now = x, opt.init(x)
        for _ in range(int(state.step)):
            now = opt.step(now[0], x, now[1])
        print(work(x) == expected, state.step > 1, sb.digest(now) == sb.digest((weight, state)))
    """
    assert run_script(WORK + code, OMP_NUM_THREADS="2") == ["True"] * 3


CALLS = {
    "functions": """
        ones = lambda *shape: np.ones(shape, np.float32)
        calls = [
            lambda m, n: sb.linear(ones(m, n), ones(n, n)),
            lambda m, n: sb.conv(ones(1, m, n), ones(3, m, 1)),
            lambda m, n: sb.attention(ones(1, 1, m), ones(1, n, m), ones(1, n, 8)),
            lambda m, n: sb.embedding(ones(m, n), [0]),
            lambda m, n: sb.rms_norm(ones(m, n)),
        ]
    """,
    "scope": """
        import torch, samebits.torch
        samebits.torch.reproducible().__enter__()
        calls = [
            lambda m, n: torch.ones(m, n) @ torch.ones(n, 9),
            lambda m, n: torch.ones(m, n) / (m + 1 / n),
            lambda m, n: torch.ones(m, n).mean(-1),
        ]
    """,
}


@pytest.mark.full
@pytest.mark.parametrize("kind", CALLS)
def test_changing_shapes_leak_no_memory(kind):
    code = f"""
        {kernel_cache.PRELUDE}
        import resource
        count = 100_000
        for i in range(count):
            calls[i % len(calls)](1 + i * 7 % 101, 1 + i * 11 % 211)
            if i + 1 in (count // 2, count):
                print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """
    early, late = map(int, run_script(CALLS[kind] + code))
    assert late < 1.02 * early
