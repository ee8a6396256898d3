"""What the library remembers stays small, and its names mean the same in every process."""

import dataclasses
import gc
import re

import jax
import jax.numpy as jnp
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import samebits as sb
from samebits.arrays.caches import ByArrays
from samebits.optim import control
from samebits.targets import dispatch, dynamo, names
from samebits.targets.xla import ffi

from support import run_script


def handlers(function, *arrays):
    return set(re.findall(r"samebits_\w+", jax.jit(function).lower(*arrays).as_text()))


def test_shapes_share_a_handler_whose_name_is_the_same_in_another_process():
    names = handlers(sb.softmax, jnp.ones((2, 33)))
    known = len(ffi._handlers)
    for shape in (3, 35), (90, 50), (1000, 63):
        assert handlers(sb.softmax, jnp.ones(shape)) == names
    assert len(ffi._handlers) == known
    code = """
        import jax, re
        sb.log_softmax(jax.numpy.ones(3))
        text = jax.jit(sb.softmax).lower(jax.numpy.ones((2, 33))).as_text()
        print(*re.findall(r"samebits_\\w+", text))
    """
    assert run_script(code, OMP_NUM_THREADS="3") == list(names)


def test_a_compiled_call_outlives_our_caches():
    x = jnp.linspace(0, 9, 300 * 700).reshape(300, 700)
    compiled, expected = jax.jit(sb.softmax).lower(x).compile(), sb.digest(sb.softmax(x))
    dispatch._prepared.clear()
    jax.clear_caches()
    gc.collect()
    assert sb.digest(compiled(x)) == expected


def test_a_cache_is_bounded_by_the_arrays_of_its_calls():
    cache = ByArrays()
    assert max(len(cache.keep(i, cache, 2000)) for i in range(1000)) < 100
    cache = ByArrays()
    assert max(len(cache.keep(i, cache, 10**6)) for i in range(100)) == 8


def test_kernels_for_ever_new_options_are_dropped():
    controls = sb.adam()._run.flags
    for accumulate in range(1, 400):
        control.decision_kernel(dataclasses.replace(controls, accumulate=accumulate))
    assert control.decision_kernel.cache_info().currsize < 300


def test_torch_compile_adds_no_entry_for_a_graph_that_is_traced_again():
    opt, w, sizes = sb.sgd(), torch.ones(3), []
    for _ in range(3):
        torch.compiler.reset()
        torch.compile(opt.step, fullgraph=True, backend="eager")(w, w, opt.init(w))
        sizes.append(len(names._known))
    assert sizes[2] <= sizes[0]


def test_a_graph_whose_call_has_been_dropped_says_so():
    schedule = sb.schedules.linear(1.0, 10, 0.0)
    graph = make_fx(lambda step: schedule(step))(torch.tensor(2))
    assert graph(torch.tensor(5)) == 0.5
    dispatch._prepared.clear()
    dynamo._parse.cache_clear()
    gc.collect()
    with pytest.raises(RuntimeError, match="Trace the graph again"):
        graph(torch.tensor(5))
