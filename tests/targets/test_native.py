"""The native kernels as guests in a process: memory, threads, forks and the floating-point mode."""

import concurrent.futures
import re

import numpy as np
import pytest
import torch

import samebits as sb
import samebits.torch
from samebits.optim.update import update_of
from samebits.targets import machine
from samebits.targets.llvm import chains, ir, plan, runtime

import kernel_cache
from support import assert_same_bits, final, flushing, run_script, some, wild


def test_importing_loads_no_framework_and_no_compiler():
    code = "import sys; print(*{'torch', 'jax', 'llvmlite', 'ml_dtypes'} & sys.modules.keys())"
    assert run_script(code) == []


@pytest.mark.parametrize("threads", some([1, 3], [3]))
def test_threads_follow_the_hosts_setting(threads):
    code = """
        import os, torch
        def started(w):
            opt, before = sb.adam(), len(os.listdir("/proc/self/task"))
            opt.step(w, w, opt.init(w))
            return len(os.listdir("/proc/self/task")) - before
        print(started(np.ones(10**6, np.float32)))
        torch.set_num_threads(5)
        print(started(torch.ones(10**6) + 1))  # It borrows torch's.
        if os.fork() == 0:  # Where those are gone, and torch itself would wait for them for ever.
            w = torch.from_numpy(np.ones(10**6, np.float32))
            sb.softmax(w.view(1000, 1000))
            print(len(os.listdir("/proc/self/task")), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_script(code, OMP_NUM_THREADS=str(threads)) == [str(threads - 1), "0", "5"]


def test_a_forked_child_steps_with_threads_of_its_own():
    code = """
        import os
        opt, w = sb.adam(), np.linspace(-1, 1, 10**6, dtype=np.float32)
        expected = sb.digest(opt.step(w, w, opt.init(w)))
        if os.fork() == 0:
            same = sb.digest(opt.step(w, w, opt.init(w))) == expected
            sb.adam(amsgrad=True).step(w, w, sb.adam(amsgrad=True).init(w))
            print(same, len(os.listdir("/proc/self/task")), flush=True)
            os._exit(0)
        print(os.wait()[1], sb.digest(opt.step(w, w, opt.init(w))) == expected)
    """
    assert run_script(code, OMP_NUM_THREADS="3") == ["True", "3", "0", "True"]


def test_the_gil_is_released_during_a_step():
    code = """
        import sys, threading, time
        sys.setswitchinterval(100)  # Now only a call that releases the GIL lets another thread run.
        opt, w = sb.adam(), np.ones(2 * 10**7, np.float32)
        grad, state, seen = w.copy(), opt.init(w), set()
        opt.step(w, grad, state, donate=True)
        def steps():
            for _ in range(20):
                opt.step(w, grad, state, donate=True)
        worker = threading.Thread(target=steps)
        worker.start()
        while worker.is_alive():
            seen.add(bool(w[0] != w[-1]))
            time.sleep(0.001)
        print(True in seen)
    """
    assert run_script(code, OMP_NUM_THREADS="1") == ["True"]


def test_several_python_threads_step_at_once(rng):
    opt, w = sb.adamw(weights="stochastic"), wild(rng, 300_000, "bfloat16")
    expected = final(opt, w, [w] * 30)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: final(opt, w, [w] * 30), range(8)):
            assert_same_bits(result, expected)


def test_the_callers_floating_point_mode_is_restored():
    def flushes():
        return np.float32([2.0**-126]) * np.float32(0.5) == 0

    w = np.ones(300_000, np.float32)
    final(sb.adam(), w, [w])
    assert not flushes()
    with flushing():
        final(sb.adam(), w, [w])
        assert flushes()


FENCES = f"""
        {kernel_cache.PRELUDE}
        import ctypes, mmap, optree, ml_dtypes
        PAGE, protect = mmap.PAGESIZE, ctypes.CDLL(None).mprotect
        def fenced(x, at_end):
            pages = 2 + -(-x.nbytes // PAGE) + (not x.nbytes)
            memory = np.frombuffer(mmap.mmap(-1, pages * PAGE), np.uint8)
            for page in (0, pages - 1):
                assert protect(ctypes.c_void_p(memory.ctypes.data + page * PAGE), PAGE, 0) == 0
            start = (pages - 1) * PAGE - x.nbytes if at_end else PAGE
            copy = memory[start : start + x.nbytes].view(x.dtype).reshape(x.shape)
            copy[...] = x
            return copy
        from samebits.arrays.library import NUMPY
        NUMPY.allocator = lambda shape, dtype: (
            lambda: fenced(np.zeros(shape, NUMPY.dtype(dtype)), at_end)
        )
"""
"""Puts a page that cannot be touched right beside an array, and beside every result."""


def test_no_row_kernel_touches_memory_outside_its_arrays():
    code = """
        shapes = [(rows, n) for rows in (1, 3, 17) for n in (1, 2, 7, 31, 33, 65, 513)]
        for at_end in (False, True):
            for shape, dtype in zip(shapes * 2, [ml_dtypes.bfloat16, np.float64] * len(shapes)):
                x, mask = (fenced(np.ones(shape, kind), at_end) for kind in (dtype, bool))
                labels = fenced(np.full(shape[0], shape[1] - 1), at_end)
                for axis in (0, 1):
                    sb.softmax_backward(sb.softmax(x, axis, mask=mask), x, axis)
                sb.logsumexp(x[:, :-1], length=labels)
                print(np.isfinite(sb.cross_entropy_and_grad(x, labels)[0]))
            for shape, other in [((513, 33), (33,)), ((3, 37, 5), (3, 1, 5)), ((7, 33), (7, 1))]:
                x, weight = (fenced(np.ones(each, np.float32), at_end) for each in (shape, other))
                sb.vjp(sb.rms_norm, x, weight)[1](x)
            print(sb.sum(fenced(np.ones(131_073, np.float32), at_end)) == 131_073)
    """
    assert set(run_script(FENCES + code)) == {"True"}


def test_no_product_touches_memory_outside_its_arrays(full):
    code = f"""
        def run(f, *arrays, **options):
            y, pullback = sb.vjp(f, *arrays, **options)
            print(all(np.isfinite(x).all() for x in pullback(fenced(y, at_end)) if x is not None))
        for at_end in (False, True):
            for dtype in [ml_dtypes.bfloat16, np.float32, np.float64][: {3 if full else 1}]:
                ones = lambda *shape: fenced(np.ones(shape, dtype), at_end)
                for m, k, n in [(1, 17, 33), (9, 1, 1), (50, 33, 17)]:
                    run(sb.linear, ones(m, k), ones(n, k), ones(n))
                    run(sb.matmul, ones(k, m).T, ones(k, 2 * n - 1)[:, ::2])
                    run(sb.embedding, ones(m, k), fenced(np.full(n, m - 1), at_end))
                run(sb.conv, ones(2, 3, 5, 35), ones(9, 3, 3, 3), stride=2)
                run(sb.conv, ones(3, 50, 7, 7), ones(130, 50, 3, 3))
                run(sb.matmul, ones(35, 53).T, ones(35, 300))
                run(sb.conv, ones(2, 3, 7), ones(3, 1, 2), ones(3), padding=1, groups=3)
                mask = fenced(np.ones(19, bool), at_end)
                run(sb.attention, ones(2, 9, 5), ones(1, 19, 5), ones(1, 19, 3), mask=mask)
                labels = fenced(np.full(9, 18), at_end)
                run(sb.linear_cross_entropy, ones(9, 5), ones(19, 5), labels)
    """
    assert set(run_script(FENCES + code)) == {"True"}


def test_no_whole_rule_or_average_touches_memory_outside_its_arrays(full):
    code = f"""
        shapes = [(1, 1), (33, 7), (5, 130)][{0 if full else 2} :]
        params = [np.ones(shape, ml_dtypes.bfloat16) for shape in shapes]
        for at_end in (False, True):
            fence = lambda *trees: optree.tree_map(lambda x: fenced(x, at_end), trees)
            for opt in sb.muon(), sb.adafactor(), sb.lamb():
                for donate in (False, True):
                    _, state = opt.step(*fence(params, params, opt.init(params)), donate=donate)
                    print(int(state.step) == 1)
            ema = sb.ema()
            ema.update(*fence(ema.init(params), params, state))
    """
    assert set(run_script(FENCES + code)) == {"True"}


def test_no_call_holds_all_the_windows_scores_or_logits():
    code = """
        import resource
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        ones = lambda *shape: np.ones(shape, np.float32)
        for f, arrays, options in [  # Each of those would take at least 250 MB.
            (sb.conv, [ones(1, 1, 1 << 16), ones(1, 1, 1000)], {"padding": 1}),
            (sb.attention, [ones(1, 8000, 1)] * 3, {"causal": True}),
            (sb.linear_cross_entropy, [ones(2048, 1), ones(32_000, 1), [0] * 2048], {}),
        ]:
            before = peak()
            y, pullback = sb.vjp(f, *arrays, **options)
            pullback(y)
            print(peak() - before)
    """
    assert max(map(int, run_script(code))) < 120


def test_changing_shapes_and_rates_leak_no_memory_and_no_kernels(full):
    code = f"""
        import gc, resource
        from samebits.arrays import caches
        from samebits.targets.llvm import plan
        steps = {100_000 if full else 2000}
        caches._ENTRIES = min(caches._ENTRIES, steps // 40)
        for step in range(steps):
            w = np.ones(1 + step * 7 % 10_007, np.float32)
            opt = sb.adamw(1e-3 / (1 + step), (0.9, 1 - 1 / (2 + step)), max_grad_norm=1.0 + step)
            opt.step(w, w.copy(), opt.init(w), donate=True)
            if step + 1 in (steps // 4, steps):
                print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
                print(plan._compile.cache_info().misses)
    """
    early, kernels, late, kernels_later = map(int, run_script(code))
    assert (late < 1.02 * early, kernels_later) == (True, kernels)


def test_no_kernel_touches_memory_outside_its_arrays():
    code = """
        from samebits.optim.moments import MOMENT_STORAGES
        from samebits.optim.weights import WEIGHT_STORAGES
        moments = list(MOMENT_STORAGES)
        for i, weights in enumerate(WEIGHT_STORAGES):
            opt = sb.adam(weights=weights, moments=moments[i % len(moments)], max_grad_norm=1.0,
                          accumulate=1 + i % 2)
            kinds = (ml_dtypes.bfloat16, np.float16, np.complex128)
            params = [np.ones(n, dtype) for dtype in kinds for n in range(70)]
            for at_end in (False, True):
                args = params, params, opt.init(params)
                args = optree.tree_map(lambda x: fenced(x, at_end), args)
                for donate in (False, True, True, False):
                    _, state = opt.step(*args, donate=donate)
                print(int(state.step) > 0)
    """
    assert set(run_script(FENCES + code)) == {"True"}


def test_a_step_in_place_allocates_nothing_of_a_tensors_size():
    """Python's own tools do not see what the native runtime allocates, but the peak does."""
    code = """
        import ml_dtypes, re
        def peak():
            return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
        opt = sb.adamw(weights="stochastic", max_grad_norm=1.0)
        for size in (10**6, 2 * 10**7):  # The first loads all code.
            w, grad = np.ones((2, size), ml_dtypes.bfloat16)
            state = opt.init(w)
            for moment in state.buffers.values():
                moment[...] = 1  # Pages count only once they are touched.
            before = peak()
            opt.step(w, grad, state, donate=True)
        print((peak() - before) / w.nbytes)
    """
    assert float(*run_script(code)) < 0.1


def test_a_child_that_is_forked_while_another_thread_compiles_works(full):
    code = f"""
        import itertools, os, signal, sys, threading
        sys.setswitchinterval(1e-5)
        def meet_new_shapes():
            for size in itertools.count(2):
                sb.softmax(np.ones(size, np.float32))
                sb.schedules.constant(size)(np.ones(1, np.int32), compiled=False)
        sb.softmax(np.ones(1, np.float32))
        threading.Thread(target=meet_new_shapes, daemon=True).start()
        for _ in range({40 if full else 15}):
            if os.fork() == 0:
                signal.alarm(60)
                sb.softmax(np.ones((2, 1), np.float32))
                sb.schedules.constant(0.5)(np.ones(1, np.int32), compiled=False)
                os._exit(0)
            assert os.wait()[1] == 0
        os._exit(0)
    """
    run_script(code)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_torch_step_allocates_no_tensor(layout):
    p = torch.nn.Parameter(torch.ones(8, 8, 3, 3, dtype=torch.bfloat16).to(memory_format=layout))
    p.grad = torch.ones_like(p)
    opt = samebits.torch.AdamW([p])
    opt.step()
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        opt.step()
        torch.empty(3)
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) == 12


@pytest.mark.parametrize("triple", ["aarch64-unknown-linux-gnu", "x86_64-pc-windows-msvc"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_code_for_other_systems_has_vectors_and_no_fused_multiply_add(triple, dtype):
    arm = triple.startswith("aarch64")
    other = machine.Machine(triple, "generic" if arm else "haswell", hardware_flush=not arm)
    opt = sb.adamw(weights="stochastic", moments="bfloat16")
    kernel = update_of(opt._settings[()].recipe, opt._run.flags, dtype, dtype).kernel
    code = other.assembly(plan.kernel_source(plan.lowered(kernel, other), other))
    assert ("fsqrt\tv" if arm else "vsqrtps") in code
    assert not any(fused in code for fused in ("fmla", "fmls", "fmadd", "fmsub"))
    assert "serve" in other.assembly(runtime.runtime_source(other))


@pytest.mark.parametrize("wide", ["float32", "float64"])
def test_the_inner_loop_of_a_product_spills_no_register_on_arm(wide):
    arm = machine.Machine("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")
    code = arm.assembly(ir.module(*chains.Tile(8, 3, wide, 400, "").routines(arm)))
    loop = max(re.split(r"\n\.LBB|\tb\.", code), key=lambda block: block.count("fmla"))
    assert (loop.count("fmla"), "[sp" in loop) == (48, False)
