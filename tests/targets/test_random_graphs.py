"""Random formulas, dtypes, shapes, strides and special values give the same bits everywhere."""

import functools
import operator

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import samebits as sb
from samebits import ops
from samebits.arrays import dtypes
from samebits.graph.rounding import cast
from samebits.graph.value import const
from samebits.targets import dispatch
from samebits.targets.llvm.target import Llvm
from samebits.targets.triton.interpreter import interpreted

from support import (
    LIBRARIES,
    MACHINES,
    REFERENCE,
    Backend,
    Formula,
    any_bits,
    as_dtype,
    assert_same_bits,
    edges,
    some,
    wild,
    x64_for,
)

OPERATIONS = {
    **{name: (getattr(operator, name), 2) for name in ("add", "sub", "mul", "truediv")},
    **{name: (getattr(ops, name), 2) for name in ("maximum", "minimum")},
    **{name: (getattr(ops, name), 1) for name in ("sqrt", "sign", "exp")},
    "neg": (operator.neg, 1),
    "abs": (abs, 1),
    "multiply_add": (lambda a, b, c: a * b + c, 3),
    "where_less": (lambda a, b, c: ops.where(a < b, c, a), 3),
    "where_equal": (lambda a, b, c: ops.where(a == b, b, c), 3),
    **{half: (lambda x, half=half: ops.round_to(x, half), 1) for half in dtypes.HALVES},
}
CONSTANTS = [0.0, -0.0, 1.0, -1.0, 2.0, 0.1, 3.0, 2.0**-126, 2.0**127, np.inf, np.nan]
LAYOUTS = [np.copy, np.asfortranarray, lambda x: np.repeat(x, 2, axis=-1)[..., ::2]]

picks = st.integers(0, 99)
shapes = st.lists(st.sampled_from([1, 2, 3, 5, 17, 33, 0]), min_size=1, max_size=3).map(tuple)
floats = st.sampled_from(dtypes.FLOATS)
recipes = st.lists(
    st.tuples(st.sampled_from(list(OPERATIONS)), picks, picks, picks), min_size=1, max_size=12
)


def awkward(rng, shape, dtype):
    size = int(np.prod(shape))
    kinds = [
        wild(rng, size, dtype, 0.05),
        any_bits(rng, size, dtype),
        as_dtype(rng.choice(edges(dtypes.compute_dtype(dtype)), size), dtype),
    ]
    chosen = np.stack(kinds)[rng.choice(3, size, p=[0.6, 0.2, 0.2]), np.arange(size)]
    return chosen.reshape(shape)


def everywhere(function, arrays, layout, machines=MACHINES):
    """Compares `function(arrays, compiled)` on each target with NumPy eager."""
    expected, strided = (
        function(arrays, REFERENCE.compiled),
        [LAYOUTS[layout](x) if x.ndim else x for x in arrays],
    )
    for name in machines:
        with dispatch.diverted(target_for(MACHINES[name])):
            assert_same_bits(function(strided, True), expected, name)
    tensors = [as_strided_tensor(x) for x in strided]
    assert_same_bits(function(tensors, False), expected, "torch eager")
    with interpreted():
        assert_same_bits(function(tensors, True), expected, "triton")
    with x64_for(arrays):
        for backend in (Backend("jax", True), Backend("xla", True)):
            assert_same_bits(function(backend.put(arrays), True), expected, backend)


@functools.cache
def target_for(machine):
    return Llvm(LIBRARIES["numpy"], machine)


def as_strided_tensor(x):
    library = LIBRARIES["torch"]
    tensor = library.from_numpy(x)
    strides = [step // x.itemsize for step in x.strides]
    return tensor.new_empty_strided(x.shape, strides).copy_(tensor)


@given(
    recipes,
    st.lists(st.sampled_from(CONSTANTS), max_size=2),
    floats,
    floats,
    shapes,
    st.integers(0, 2),
    picks,
)
def test_formulas(full, recipe, constants, first, second, shape, layout, seed):
    wide = dtypes.compute_dtype(first, second)

    def formula(*inputs):
        values = [const(x, wide) for x in constants] + [cast(x, wide) for x in inputs]
        for name, *operands in recipe:
            function, arity = OPERATIONS[name]
            values.append(function(*(values[-1 - i % len(values)] for i in operands[:arity])))
        return cast(values[-1] * values[len(constants)], first)

    rng = np.random.default_rng(seed)
    arrays = [awkward(rng, shape, first), awkward(rng, shape, second), awkward(rng, (), wide)]
    host, *others = MACHINES  # Without --full, the others take turns.
    everywhere(
        lambda x, compiled: dispatch.run(Formula(formula), x, compiled=compiled)[1],
        arrays,
        layout,
        MACHINES if full else [host, others[(seed + len(recipe)) % len(others)]],
    )


@pytest.mark.parametrize("name", some(["softmax", "log_softmax"], ["log_softmax"]))
@settings(max_examples=max(1, settings().max_examples // 20))
@given(floats, shapes, picks, st.integers(0, 2), picks)
@example("float32", (5, 70), 1, 2, 0)  # Hypothesis begins with rows of one element.
@example("bfloat16", (33, 3, 17), 0, 1, 1)
def test_rows(name, dtype, shape, axis, layout, seed):
    def both_ways(arrays, compiled):
        x, grad, mask = arrays
        y = getattr(sb, name)(x, axis % len(shape), mask=mask, compiled=compiled)
        return y, getattr(sb, f"{name}_backward")(y, grad, axis % len(shape), compiled=compiled)

    rng = np.random.default_rng(seed)
    tame = as_dtype(rng.normal(size=shape) * 20, dtype)
    x = np.where(rng.random(shape) < 0.1, awkward(rng, shape, dtype), tame)
    everywhere(both_ways, [x, wild(rng, shape, dtype), rng.random(shape) < 0.8], layout)
