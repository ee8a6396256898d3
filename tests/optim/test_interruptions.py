"""An exception or a signal, at any moment, leaves the caller a whole run to save."""

import contextlib
import faulthandler
import itertools
import signal
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optree
import pytest
import torch

import samebits as sb
import samebits.torch
from samebits.arrays import interrupts
from samebits.targets.triton.interpreter import interpreted

from support import host, run_script, some

SOURCE = str(Path(sb.__file__).parent)


@sb.rule
def count(weight, grad, moments, step, lr=1.0):
    """With gradients of 1, every number of a whole run is its count of steps, or minus that."""
    return -lr * grad, {"n": moments["n"] + grad}


class Count(samebits.torch.Optimizer):
    rule = count


def is_whole(params, state):
    counts = optree.tree_leaves((state.counts, state.buffers, [-host(x) for x in params]))
    return all((host(x) == int(state.step)).all() for x in counts)


class Functional:
    def __init__(self, make, **options):
        self.params, self.opt = [make() for _ in range(2)], count(**options)
        self.grads, self.state = [x * 0 + 1 for x in self.params], self.opt.init(self.params)

    def step(self):
        self.params, self.state = self.opt.step(self.params, self.grads, self.state, donate=True)

    def is_whole(self):
        return is_whole(self.params, self.state)


class FirstInTorch:
    def __init__(self):
        self.opt = Count([torch.zeros(6)[::2] for _ in range(2)])
        for weight in self.opt.param_groups[0]["params"]:
            weight.grad = torch.ones(3)
        self.step = self.opt.step

    def is_whole(self):
        params, state = samebits.torch.to_functional(self.opt)
        return is_whole(params.values(), state)


RUNS = {
    "strided": lambda: Functional(lambda: np.zeros(6, np.float32)[::2]),
    "negated": lambda: Functional(lambda: torch._neg_view(torch.zeros(3))),
    "eager": lambda: Functional(lambda: np.zeros(3, np.float32), compiled=False),
    "first in torch": FirstInTorch,
    "jax": lambda: Functional(lambda: jnp.zeros(3)),
    "triton": lambda: Functional(lambda: torch.zeros(3)),
}


@contextlib.contextmanager
def at_each_line(action):
    """Calls `action(place)` before each line of our source."""

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(SOURCE):
            return None
        if event == "line":
            action((frame.f_code.co_filename, frame.f_lineno))
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


@contextlib.contextmanager
def handling(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)


def moments(make):
    """The numbers of the first, second and last visit to each line in a step."""
    make().step()
    run, places = make(), []
    with at_each_line(places.append):
        run.step()
    visits = {}
    for i, place in enumerate(places):
        visits.setdefault(place, []).append(i)
    return {place: {*x[:2], x[-1]} for place, x in visits.items()}


def interrupt_at(moment, step, interrupt):
    clock = itertools.count()
    with at_each_line(lambda place: next(clock) == moment and interrupt()):
        step()


@pytest.mark.parametrize("name", ["strided", "negated", "eager", "first in torch"])
def test_an_exception_at_any_line(name):
    def fail():
        raise ValueError("at any moment")

    for place, numbers in moments(RUNS[name]).items():
        # Only these can be running once something has been written.
        if Path(place[0]).stem in ("binding", "eager", "target", "flat", "nested", "optimizer"):
            for moment in numbers:
                run = RUNS[name]()
                # Unlike a signal, this can come between a block and the exit of its `with`.
                with (
                    contextlib.suppress(ValueError),
                    torch.enable_grad(),
                    torch._C._EnableTorchFunction(),
                ):
                    interrupt_at(moment, run.step, fail)
                assert run.is_whole(), place


@pytest.mark.parametrize("name", ["strided", "jax", "triton"])
def test_a_handler_that_saves_and_exits(name):
    def handler(number, frame):
        with contextlib.suppress(RuntimeError):  # JAX refuses to read what has been donated.
            seen.append(run.is_whole())
        sys.exit()

    seen, files = (
        [],
        ("target",) if name == "triton" else ("binding", "flat", "nested", "optimizer"),
    )
    with interpreted() if name == "triton" else contextlib.nullcontext(), handling(handler):
        for place, numbers in moments(RUNS[name]).items():
            if Path(place[0]).stem in files and (name != "triton" or len(numbers) > 1):
                for moment in numbers:
                    run = RUNS[name]()
                    with pytest.raises(SystemExit):
                        interrupt_at(moment, run.step, lambda: signal.raise_signal(signal.SIGUSR1))
                    assert run.is_whole(), place
    assert set(seen) == {True}


def test_held_signals_are_handled_afterwards_and_handlers_put_back():
    events = []
    with handling(handler := lambda *_: events.append("handled")):
        with interrupts.held():
            signal.raise_signal(signal.SIGUSR1)
            events.append("written")
        assert signal.getsignal(signal.SIGUSR1) is handler
    assert events == ["written", "handled"]


def test_a_handler_that_c_code_has_put_first_stays(tmp_path):
    with handling(lambda *_: None), open(tmp_path / "dump", "w") as file:
        faulthandler.register(signal.SIGUSR1, file, chain=True)
        with interrupts.held():
            pass
        signal.raise_signal(signal.SIGUSR1)
        faulthandler.unregister(signal.SIGUSR1)
    assert (tmp_path / "dump").read_text()


def test_converting_is_not_cut_in_two():
    def make():
        weight = torch.ones(3, dtype=torch.bfloat16)
        weight.grad = weight.clone()
        opt = samebits.torch.Adam([weight])
        opt.step()
        opt.step, opt.plain_step = lambda: opt.convert(moments="bfloat16"), opt.step
        return opt

    with handling(lambda *_: sys.exit()):
        for (file, _), numbers in moments(make).items():
            for moment in numbers if file.endswith("optimizer.py") else ():
                opt = make()
                with pytest.raises(SystemExit):
                    interrupt_at(moment, opt.step, lambda: signal.raise_signal(signal.SIGUSR1))
                opt.plain_step()


def test_donated_arrays_hold_the_run_after_the_error_at_the_floor():
    run = Functional(lambda: jnp.zeros(3), loss_scale=sb.LossScale(1.0, minimum=1.0))
    run.step()
    run.grads = [x * np.nan for x in run.grads]
    with pytest.raises(FloatingPointError):
        run.step()
    assert (run.is_whole(), run.state.step, run.state.skipped) == (True, 1, 1)


@pytest.mark.parametrize("kind", some(["compiled", "strided", "eager"], ["strided"]))
def test_real_signals_on_large_arrays(kind, full):
    code = f"""
        import optree, random, signal, sys
        @sb.rule
        def count(weight, grad, moments, step, lr=1.0):
            return -lr * grad, {{"n": moments["n"] + grad}}
        kind, size = {kind!r}, 200_000
        params = [np.zeros(2 * size, np.float32)[:: 2 if kind == "strided" else 1] for _ in "abc"]
        grads, opt = [np.ones_like(x) for x in params], count(compiled=kind != "eager")
        state = opt.init(params)
        opt.step(params, grads, state, donate=True)
        signal.signal(signal.SIGALRM, lambda *_: sys.exit())
        for _ in range({3000 if full and kind != "eager" else 150}):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 8e-3))
                while True:
                    opt.step(params, grads, state, donate=True)
            except SystemExit:
                counts = optree.tree_leaves((state.counts, state.buffers, [-x for x in params]))
                print(all((x == state.step).all() for x in counts))
    """
    assert set(run_script(code)) == {"True"}
