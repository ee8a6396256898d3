"""Policies: how they are read, and their casts."""

import collections
import dataclasses
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import samebits as sb
from samebits.arrays import dtypes

from support import LIBRARIES, Backend, any_bits, as_dtype, assert_same_bits, x64_for

F16, BF16, F32 = "float16", "bfloat16", "float32"
SPELLINGS = {
    (F32, F16, F16): ["mixed_float16", " Mixed Float16\n", "16-mixed", "fp16-mixed", "c=half"],
    (F32, BF16, BF16): ["mixed_bfloat16", "BF16-Mixed", "bf16_mixed", "params=full, compute=bf16,"],
    (BF16, BF16, BF16): ["bfloat16", "bf16", "bf16-true", "p=bf16"],
    (F16, F16, F16): ["float16", "fp16", "F16", "16-true", "half"],
    (F32, F32, F32): ["float32", "32", "32-true", "full"],
    (F32, F16, F32): ["p=f32,c=f16,o=f32", "output = float32 , compute = float16"],
    ("int32",) * 3: ["int32"],
}


@pytest.mark.parametrize(("roles", "texts"), SPELLINGS.items())
def test_parse(roles, texts):
    policy = sb.Policy(*roles)
    assert dataclasses.astuple(policy) == roles
    assert {sb.Policy.parse(text) for text in [*texts, str(policy)]} == {policy}
    assert pickle.loads(pickle.dumps(policy)) == policy
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.param = F16


def test_any_librarys_dtypes():
    assert sb.Policy(np.float32, torch.bfloat16, jnp.float16) == sb.Policy(F32, BF16, F16)
    with pytest.raises(TypeError, match="compute must be a dtype"):
        sb.Policy(compute=16)


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("mixed_flaot16", ValueError, "Did you mean 'mixed_float16'"),
        ("mixed_float32", ValueError, "no policy"),
        ("mixed_bf16-true", ValueError, "no policy"),
        ("", ValueError, "no policy"),
        ("16", ValueError, "Say which"),
        ("compte=f16", ValueError, "Did you mean 'compute'"),
        ("p=f32,params=f16", ValueError, "sets param twice"),
        ("p=f24", ValueError, "no dtype"),
        (np.float16, TypeError, "takes a string"),
    ],
)
def test_bad_names(text, error, message):
    with pytest.raises(error, match=message):
        sb.Policy.parse(text)


def flushed(x):
    return np.where(abs(x) < np.finfo(x.dtype).tiny, np.copysign(0, x), x)


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(dtypes.FLOATS, 2)))
def test_casts_have_the_same_bits_everywhere(rng, source, target):
    x = np.concatenate([any_bits(rng, 3000, source), as_dtype(rng.normal(size=999), source)])
    with np.errstate(all="ignore"):  # By way of float32, whose subnormals are zero.
        expected = as_dtype(flushed(as_dtype(x, F32)), target)
    cast = sb.Policy(target).cast_to_param
    with x64_for([x, expected]):
        for library in [*LIBRARIES, "xla"]:
            backend = Backend(library, True)
            if backend.has(source) and backend.has(target):
                function = jax.jit(cast) if library == "xla" else cast
                assert_same_bits(function(backend.put(x)), expected, library)


def test_a_compiler_cannot_drop_a_round_trip(rng):
    x, policy = as_dtype(rng.normal(size=64), F32), sb.Policy(F32, BF16, F32)

    def there_and_back(x):
        return policy.cast_to_output(policy.cast_to_compute({"x": x}))["x"]

    expected = as_dtype(as_dtype(x, BF16), F32)
    assert_same_bits(jax.jit(there_and_back)(x), expected)
    assert_same_bits(torch.compile(there_and_back, fullgraph=True)(torch.tensor(x)), expected)


def test_only_floating_arrays_are_touched():
    others = [np.arange(3), np.ones(2, bool), np.ones(2, np.complex64), 1.5, "text", None, print]
    pair = collections.namedtuple("Pair", "a b")(torch.ones(1), others)
    tree = {"z": pair, "a": collections.OrderedDict(w=sb.Variable(np.ones(1)))}
    cast = sb.Policy(F16).cast_to_compute(tree)
    assert list(cast) == ["z", "a"]
    assert (cast["z"].a.dtype, cast["a"]["w"].array.dtype) == (torch.float16, np.float16)
    assert all(a is b for a, b in zip(cast["z"].b, others, strict=True))
    assert sb.Policy(F16).cast_to_compute(others) is others
    assert sb.Policy("int32").cast_to_compute(pair) is pair


def test_nodes_that_only_jax_knows():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Model:
        weight: object

    assert sb.Policy(BF16).cast_to_param([Model(jnp.ones(2))])[0].weight.dtype == jnp.bfloat16


def test_casts_are_differentiable():
    cast, expected = sb.Policy(BF16).cast_to_compute, np.float32([2, 6])
    x = torch.tensor([1.0, 3.0], requires_grad=True)
    (gradient,) = torch.autograd.grad((cast(x) ** 2).sum(), x, create_graph=True)
    assert_same_bits(gradient, expected)
    assert torch.autograd.grad(gradient.sum(), x)[0].tolist() == [2, 2]
    for derivative in (jax.grad, jax.jacfwd):
        gradient = derivative(lambda x: (cast(x) ** 2).sum().astype(F32))(jnp.array([1.0, 3.0]))
        assert_same_bits(gradient, expected)


@pytest.mark.parametrize("library", [np, torch, jnp])
@pytest.mark.parametrize(
    ("policy", "source", "shape", "expected"),
    [
        ("mixed_bfloat16", F32, (), F32),
        ("float16", F32, (), F32),
        ("mixed_bfloat16", F32, (1,), BF16),
        ("mixed_bfloat16", F16, (), BF16),
        ("float32", F16, (), F32),
        ("c=f32,o=bf16", F32, (), BF16),
        ("c=bf16,o=f16", F32, (), F16),
    ],
)
def test_a_layer_leaves_a_wide_scalar_wide(library, policy, source, shape, expected):
    policy, x = sb.Policy.parse(policy), library.ones(shape, dtype=getattr(library, source))
    assert dtypes.name_of(policy.wrap(lambda: [x])()[0].dtype) == expected
    assert dtypes.name_of(policy.cast_to_output(x).dtype) == policy.output


def test_a_subnormal_cotangent_or_tangent_of_a_cast_is_zero_everywhere():
    cast = sb.Policy.parse("mixed_bfloat16").cast_to_compute
    cotangent = as_dtype([1e-39, -1e-39, 3], BF16)
    x = torch.ones(3, requires_grad=True)
    cast(x).backward(Backend("torch", True).put(cotangent))
    assert_same_bits(x.grad, np.float32([0.0, -0.0, 3]))
    pull_back = jax.vjp(cast, jax.numpy.ones(3))[1]
    for function in (pull_back, jax.jit(pull_back)):
        assert_same_bits(function(jax.numpy.array(cotangent))[0], x.grad)
    tangent = jax.jvp(cast, [jax.numpy.ones(3)], [jax.numpy.array(cotangent.astype(np.float32))])[1]
    assert_same_bits(tangent, as_dtype([0.0, -0.0, 3], BF16))
    assert jax.grad(lambda x: cast(x).astype("float32"))(1.5) == jax.jvp(cast, [1.5], [1.0])[1] == 1
