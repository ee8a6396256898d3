"""Whatever kind of array a function is handed: the bits of a plain copy, or an error of ours."""

import contextlib
import copy
import functools
import io
import tempfile
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optree
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import samebits as sb
import samebits.optax
import samebits.torch
from samebits.arrays.torch import TORCH
from samebits.cli.cases import formulas
from samebits.targets.survey import surveyor
from samebits.targets.triton.interpreter import interpreted

from support import EVERY_MOMENT, RULES, Backend, assert_same_bits, some

SCHEDULE = sb.schedules.cosine(1e-3, 1000, 1e-5, warmup_steps=100)


def tensor(x):
    return torch.from_numpy(np.array(x))


class Subarray(np.ndarray):
    def __array_ufunc__(self, *args, **kwargs):
        raise AssertionError("a subclass's arithmetic was used")


class Subtensor(torch.Tensor):
    pass


def unaligned(x):
    array = np.ndarray(x.shape, x.dtype, bytearray(x.nbytes + 1), offset=1)
    array[...] = x
    return array


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


def shrunk(x, size):
    array = tensor(x).clone()
    array.untyped_storage().resize_(size(array.nbytes))
    return array


def inference(x):
    with torch.inference_mode():
        return tensor(x).clone()


def escaped(x, transform):
    kept = []
    transform(lambda inner: kept.append(inner) or inner.sum())(tensor(x))
    return kept[0].requires_grad_(False) if x.ndim == 0 else kept[0]


def deleted(x):
    array = jnp.array(x)
    array.delete()
    return array


def floating(make):
    return lambda x: make(x) if x.dtype.kind == "f" else tensor(x)


ACCEPTED = {
    "numpy": {
        "scalar": lambda x: x[()],
        "reversed": lambda x: np.flip(np.flip(x).copy()) if x.ndim else x,
        "sliced": lambda x: np.stack([x, x], -1)[..., 1],
        "column-major": lambda x: np.array(x, order="F"),
        "unaligned": unaligned,
        "read-only": read_only,
        "broadcast": lambda x: np.broadcast_arrays(x, np.ones((1, *x.shape)))[0][0, ...],
        "matrix": lambda x: x.view(np.matrix) if x.ndim == 2 else x,
        "subclass": lambda x: x.view(Subarray),
    },
    "torch": {
        "sliced": lambda x: torch.stack([tensor(x)] * 2, -1)[..., 1],
        "transposed": lambda x: (
            tensor(x.T.copy()).permute(*reversed(range(x.ndim))) if x.ndim else tensor(x)
        ),
        "negated": floating(lambda x: torch._neg_view(-tensor(x))),
        "imaginary": floating(lambda x: torch.complex(tensor(x), -tensor(x)).conj().imag),
        "zero": lambda x: torch._efficientzerotensor((2, *x.shape), dtype=tensor(x).dtype)[1],
        "copy on write": lambda x: tensor(x).clone()._lazy_clone(),
        "parameter": lambda x: torch.nn.Parameter(tensor(x), requires_grad=False),
        "subclass": lambda x: tensor(x).as_subclass(Subtensor),
        "inference": inference,
        "left over from grad": floating(lambda x: escaped(x, torch.func.grad)),
    },
    "jax": {
        "weakly typed": lambda x: jnp.asarray(x.item()) if not x.ndim else jnp.array(x),
        "on another device": lambda x: jax.device_put(x, jax.devices()[0]),
    },
}
REFUSED = {
    "numpy": {
        "masked": np.ma.masked_array,
        "swapped": lambda x: x.astype(x.dtype.newbyteorder() if x.itemsize > 1 else ">i2"),
    },
    "torch": {
        "freed": lambda x: shrunk(x, lambda size: 0),
        "shrunk": lambda x: shrunk(x, lambda size: size - 1),
        "functional": lambda x: torch._to_functional_tensor(tensor(x)),
        "left over from vmap": lambda x: escaped(x[None], torch.vmap),
        "fake": lambda x: FakeTensorMode().from_tensor(tensor(x)),
        "wrapper": lambda x: TwoTensor(tensor(x), tensor(x)),
        "meta": lambda x: tensor(x).to("meta"),
        "sparse": lambda x: tensor(x).to_sparse(),
        "uninitialised": lambda x: torch.nn.UninitializedParameter(),
    },
    "jax": {"deleted": deleted},
}
"""Each makes such an array from one of NumPy."""


def stepped(name, donate):
    def step(weight, grad, scale, compiled):
        opt = RULES[name](
            **EVERY_MOMENT.get(name, {}), lr=0.1, max_grad_norm=9.0, compiled=compiled
        )
        state = opt.init(weight)
        weights = [opt.step([weight], [grad], opt.init([weight]), donate=donate, lr_scale=scale)]
        return weights[0][0], weights[0][1].buffers, state.counts

    return step


def torch_step(master, grad, lr, compiled):
    weight = torch.ones(3, 33)
    opt = samebits.torch.SGD([weight], lr, momentum=0.9, compiled=compiled)
    opt.load_master_params([master])
    weight.grad = grad
    opt.step()
    return weight, opt.master_params(), samebits.torch.to_functional(opt)[1].buffers


def masters(weight, master, compiled):
    opt = sb.sgd(compiled=compiled)
    state = opt.init(weight)
    loaded = opt.load_master_params(weight, state, master)[0]
    return loaded, opt.master_params(weight, state), opt.convert(weight, state)[0]


def averaged(first, x, decay, compiled):
    ema = sb.ema(compiled=compiled)
    return ema.value(ema.update(ema.init(first), x, decay=decay))


def saved(x, compiled):
    with tempfile.TemporaryDirectory() as folder:
        sb.save(f"{folder}/x", [x])
        return sb.load(f"{folder}/x"), np.frombuffer(sb.digest(x).encode(), np.uint8)


def assigned(x, y, compiled):
    variable = sb.Variable(x)
    variable.assign_add(y)
    with sb.autocast("bfloat16"):
        return variable.value


def rows(name):
    return lambda x, mask, length, temperature, compiled: getattr(sb, name)(
        x, mask=mask, length=length, temperature=temperature, compiled=compiled
    )


def backward(name):
    return lambda y, grad, compiled: getattr(sb, name)(y, grad, compiled=compiled)


def loss(name):
    return lambda x, labels, z_loss, compiled: getattr(sb, name)(
        x, labels, z_loss=z_loss, compiled=compiled
    )


def formula(name):
    return lambda *given: getattr(sb, name)(*given[:-1], compiled=given[-1])


def attention(q, k, v, mask, scale, compiled):
    return sb.attention(q, k, v, mask=mask, scale=scale, compiled=compiled)


def plateau(value, compiled):
    machine = sb.plateau(compiled=compiled)
    return machine.update(machine.init(), value)


FUNCTIONS = {
    **{
        x: (rows(x), "x mask labels number")
        for x in ("softmax", "log_softmax", "softmin", "logsumexp")
    },
    **{
        f"{x}_backward": (backward(f"{x}_backward"), "x x")
        for x in ("softmax", "log_softmax", "softmin")
    },
    **{x: (formula(x), "x " * each.arrays) for x, each in formulas().items()},
    "vjp": (lambda x, grad, compiled: sb.vjp(sb.softmax, x, compiled=compiled)[1](grad), "x x"),
    "logsumexp_backward": (backward("logsumexp_backward"), "x row"),
    **{x: (loss(x), "x labels number") for x in ("cross_entropy", "cross_entropy_and_grad")},
    "matmul": (formula("matmul"), "x vector"),
    "linear": (formula("linear"), "x square vector"),
    "conv": (formula("conv"), "heads window vector"),
    "embedding": (formula("embedding"), "square labels"),
    "attention": (attention, "heads heads heads square number"),
    "linear_cross_entropy": (formula("linear_cross_entropy"), "x square labels"),
    **{name: (stepped(name, False), "x x number") for name in RULES},
    "in place": (stepped("adamw", True), "x x number"),
    "a bias": (stepped("sgd", False), "number number number"),
    "ema": (averaged, "x x number"),
    "Optimizer": (masters, "x x"),
    "schedules": (lambda step, compiled: SCHEDULE(step, compiled=compiled), "labels"),
    "plateau": (plateau, "number"),
    "Policy": (lambda x, compiled: sb.Policy.parse("bf16").cast_to_compute(x), "x"),
    "Variable": (assigned, "x x"),
    "save": (saved, "x"),
}
"""A call of each public function, and what each of its arrays is."""
USUAL = {
    "adamw",
    "in place",
    "a bias",
    "ema",
    "Optimizer",
    "schedules",
    "plateau",
    "Policy",
    "Variable",
    "save",
    "softmax",
    "logsumexp_backward",
    "cross_entropy_and_grad",
    "rms_norm",
    "sum",
    "linear",
}
"""One of each kind. The others share their way to the gate."""


def test_every_public_function_is_tried():
    without_arrays = {"LossScale", "Numerics", "OptimizerState", "PlateauState", "ops", "rule"}
    by_others = {"EMA", "EMAState", "Plateau", "autocast", "digest", "function", "load"}
    assert set(sb.__all__) - FUNCTIONS.keys() == without_arrays | by_others


def inputs(roles, shape, seed):
    rng = np.random.default_rng(seed)
    makers = {
        "x": lambda: np.float32(rng.normal(size=shape)),
        "row": lambda: np.float32(rng.normal(size=shape[:-1])),
        "vector": lambda: np.float32(rng.normal(size=shape[-1])),
        "square": lambda: np.float32(rng.normal(size=shape[-1:] * 2)),
        "heads": lambda: np.float32(rng.normal(size=(2, *shape[-1:] * 2))),
        "window": lambda: np.float32(rng.normal(size=(*shape[-1:] * 2, 2))),
        "mask": lambda: rng.random(shape) < 0.8,
        "labels": lambda: np.int32(rng.integers(1, shape[-1], shape[:-1])),
        "number": lambda: np.float32(rng.uniform(0.5, 1)),
    }
    return [np.array(makers[role]()) for role in roles.split()]


@contextlib.contextmanager
def refusal():
    """An error that one of our own checks raises, with a remedy in it."""
    with pytest.raises((TypeError, ValueError, RuntimeError)) as caught:
        yield
    is_ours = "samebits" in caught.traceback[-1].path.parts[-3:]
    assert is_ours or "uninitialized parameter" in str(caught.value), repr(caught.value)


@functools.lru_cache(maxsize=8)
def eager_result(name, shape, seed, zeroed):
    """For plain NumPy arrays, of which the one numbered `zeroed`, if any, holds zeros."""
    function, roles = FUNCTIONS[name]
    plain = inputs(roles, shape, seed)
    return function(*(np.zeros_like(x) if i == zeroed else x for i, x in enumerate(plain)), False)


def try_kind(name, library, kind, shape, seed, compiled):
    function, roles = FUNCTIONS[name]
    put = Backend(library, compiled).put
    for i, role in enumerate(roles.split()):
        plain = inputs(roles, shape, seed)
        arrays = put(plain)
        arrays[i] = (ACCEPTED[library] | REFUSED[library])[kind](plain[i].copy())
        is_fixed = kind in ("read-only", "broadcast", "zero") or isinstance(arrays[i], np.generic)
        is_cold = kind == "zero" and role == "number" and "mask" in roles
        if kind in REFUSED[library] or is_cold or (name == "in place" and i == 0 and is_fixed):
            with refusal():
                function(*arrays, compiled)
        else:
            actual = function(*arrays, compiled)
            expected = eager_result(name, shape, seed, i if kind == "zero" else None)
            assert_same_bits([actual], [expected], f"{kind} argument {i}:")


@pytest.mark.parametrize("name", some(FUNCTIONS, USUAL))
@settings(max_examples=max(2, settings().max_examples // 10))
@given(st.sampled_from([(5,), (3, 33), (1, 2), (2, 3, 7)]), st.integers(0, 99), st.booleans())
def test_every_kind_of_array(name, shape, seed, compiled):
    for library in ("numpy", "torch"):
        for kind in ACCEPTED[library] | REFUSED[library]:
            for each in {True, compiled}:
                try_kind(name, library, kind, shape, seed, each)


@pytest.mark.parametrize("name", some(FUNCTIONS, USUAL))
def test_every_kind_of_jax_array(name):
    for kind in ACCEPTED["jax"] | REFUSED["jax"]:
        try_kind(name, "jax", kind, (3, 33), 0, True)


@pytest.mark.parametrize("name", ["softmax", "in place"])
def test_every_kind_of_tensor_on_a_gpu(name):
    with interpreted():
        for kind in ("negated", "zero", "subclass", "freed", "functional"):
            try_kind(name, "torch", kind, (1, 2), 0, True)


@pytest.mark.parametrize("kind", [*ACCEPTED["torch"], "freed", "shrunk", "functional", "wrapper"])
def test_every_kind_of_tensor_in_a_torch_optimizer(kind):
    make = (ACCEPTED["torch"] | REFUSED["torch"])[kind]
    for i in range(3):
        arrays = list(map(tensor, plain := inputs("x x number", (3, 33), 0)))
        arrays[i] = make(plain[i])
        plain[i] = np.zeros_like(plain[i]) if kind == "zero" else plain[i]
        with refusal() if kind in REFUSED["torch"] else contextlib.nullcontext():
            assert_same_bits([torch_step(*arrays, True)], [torch_step(*map(tensor, plain), False)])


def test_a_torch_optimizer_under_modes():
    arrays = list(map(tensor, inputs("x x number", (3, 33), 0)))
    for mode in Operations(), Halving():
        with mode:
            actual = torch_step(*arrays, True)
        assert_same_bits([actual], [torch_step(*arrays, False)])
    weight = arrays[0].clone()
    weight.grad = arrays[1]
    opt = samebits.torch.SGD([weight], 0.5, momentum=0.9)
    with FakeTensorMode(allow_non_fake_inputs=True):
        opt.step()
    opt.step()
    assert_same_bits(weight, arrays[0] - 0.5 * arrays[1])


def test_plain_tensors_take_the_quick_way():
    tensors = [torch.ones(3, 0), torch.nn.Parameter(torch.ones(2, 3).T), inference(np.ones(2))]
    found = surveyor(TORCH)(tensors)
    assert np.frombuffer(found.addresses, np.int64).tolist() == [x.data_ptr() for x in tensors]


def test_a_bias_learns_from_a_numpy_scalar():
    opt, bias = sb.sgd(0.5), np.zeros((), np.float32)
    state = opt.init(bias)
    for _ in range(30):
        bias, state = opt.step(bias, (bias - np.float32([2, 4])).mean(), state)
    assert bias == 3
    assert SCHEDULE(np.int32(50)) == np.float32(5e-4)


def test_autograds_zero_tensor():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    torch.sgn(sb.softmax(x)).sum().backward()
    assert x.grad.tolist() == [0, 0]

    (slope,) = torch.autograd.grad(x.abs().sum(), x, create_graph=True)
    (penalty,) = torch.autograd.grad(slope.square().sum(), x)
    assert penalty._is_zerotensor()
    opt = sb.sgd(0.5, weight_decay=1.0)
    assert opt.step(x, penalty, opt.init(x))[0].tolist() == [0.5, 1]


def test_a_write_does_not_reach_a_lazy_clone():
    opt, source = sb.sgd(1.0), torch.ones(8)
    weight = source._lazy_clone()
    opt.step(weight, torch.ones(8), opt.init(weight), donate=True)
    assert (weight.sum(), source.sum()) == (0, 8)


def test_the_callers_storage_can_still_be_resized(tmp_path):
    x, labels, lr = torch.ones(2, 3), torch.tensor([0, 1]), torch.tensor(0.1)
    sb.save(tmp_path / "x", x)
    sb.digest(x)
    sb.cross_entropy(x, labels)
    sb.softmax(x, length=labels)
    SCHEDULE(labels)
    opt = sb.adam(lr, compiled=False)
    state = opt.step(x, x, opt.init(x))[1]
    for array in (x, labels, lr, *state.buffers.values()):
        array.untyped_storage().resize_(0)
        assert array.untyped_storage().nbytes() == 0


def test_a_first_step_at_rest_with_a_freed_gradient():
    weight = torch.ones(10**6)
    weight.grad = shrunk(np.ones(10**6, np.float32), lambda size: 0)
    opt = samebits.torch.AdamW([weight], lr=0)
    with pytest.raises(TypeError, match="gradient of '0' has had its storage freed"):
        opt.step()
    assert not opt.state


def test_a_freed_tensor_in_a_saved_state():
    weight = torch.ones(10**6)
    weight.grad = weight.clone()
    opt = samebits.torch.AdamW([weight])
    opt.step()
    state = copy.deepcopy(opt.state_dict())
    state["state"][0]["exp_avg"].untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="saved exp_avg of '0' has had its storage freed"):
        opt.load_state_dict(state)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.add(op.namespace)
        return op(*args, **kwargs or {})


class Halving(TorchFunctionMode):
    """A kernel that wrote into what `empty` gives here would run past its end."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (
            function(*args, **kwargs or {}).half()
            if function is torch.empty
            else function(*args, **kwargs or {})
        )


@pytest.mark.parametrize("name", some(FUNCTIONS, USUAL | {"vjp", "cross_entropy"}))
def test_every_mode(name):
    function, roles = FUNCTIONS[name]

    def call(compiled=True):
        return function(*arrays, compiled)

    def fresh():
        return Backend("torch", True).put(inputs(roles, (3, 33), 0))

    arrays = fresh()
    expected = call(False)
    for compiled in (False, True):
        for mode in (
            watcher := Operations(),
            Halving(),
            torch.device("meta"),
            torch.inference_mode(),
            torch.autocast("cpu"),
        ):
            arrays = fresh()
            with mode:
                actual = call(compiled)
            assert_same_bits([actual], [expected], f"{mode}:")
        assert name == "save" or "samebits" in watcher.seen

    arrays = fresh()
    with FakeTensorMode(allow_non_fake_inputs=True), contextlib.suppress(TypeError):
        shapes = optree.tree_map(lambda x: tuple(x.shape), call())
        assert shapes == optree.tree_map(lambda x: tuple(x.shape), expected)
    assert_same_bits(arrays, fresh())


def test_a_mode_around_one_pass_alone_saves_the_same_tensors():
    def gradient(mode):
        x = torch.tensor([1.0, 2.0], requires_grad=True)
        y = checkpoint(lambda x: sb.softmax(x, temperature=0.7), x, use_reentrant=False)
        with mode:
            y[0].backward()
        return x.grad

    assert_same_bits(gradient(Operations()), gradient(contextlib.nullcontext()))


@pytest.mark.parametrize("kind", ["meta", "freed"])
def test_a_mode_does_not_let_a_flaw_through(kind):
    for name in "softmax", "cross_entropy", "in place":
        function, roles = FUNCTIONS[name]
        for i, plain in enumerate(given := inputs(roles, (2, 3), 0)):
            arrays = list(map(tensor, given))
            arrays[i] = REFUSED["torch"][kind](plain)
            with Operations(), refusal():
                function(*arrays, True)


def test_torch_compile_takes_init_numpy_numbers_and_no_meta_tensor():
    opt, w = sb.sgd(np.float32(0.5), seed=np.int64(3)), torch.ones(2)
    step = torch.compile(lambda w: opt.step(w, w, opt.init(w))[0], backend="eager")
    assert step(w).tolist() == [0.5, 0.5]
    softmax = torch.compile(lambda t: sb.softmax(w, temperature=t), backend="eager")
    with pytest.raises(Exception, match="meta device"):
        softmax(torch.ones((), device="meta"))


def test_torch_compile_gets_none_of_the_arithmetic_of_a_call_without_an_op():
    opt, w = sb.sgd(compiled=False), torch.ones(2, dtype=torch.bfloat16)
    state, graphs = opt.init(w), []
    with warnings.catch_warnings(action="ignore"):  # Dynamo remarks on what it cannot trace.
        masters = torch.compile(opt.master_params, backend=lambda g, _: graphs.append(g.code) or g)
        assert masters(w, state).tolist() == [1, 1]
    assert not [code for code in graphs if "view" in code or "where" in code]


def test_labels_may_be_anything_that_numpy_reads():
    class Series(list):
        def mask(self): ...

    assert sb.cross_entropy(np.zeros((1, 1)), Series([0])) == 0


def jit_trace(function, *arrays):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It is deprecated.
        file = io.BytesIO()
        torch.jit.save(torch.jit.trace(function, arrays), file)
        file.seek(0)
        return torch.jit.load(file)


def export(function, *arrays):
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, *x: function(*x)})
    return torch.export.export(module(), arrays).module()


TRACERS = {
    "jit": jit_trace,
    "fx": lambda function, *arrays: make_fx(function)(*arrays),
    "export": export,
    "functionalize": lambda function, *arrays: torch.func.functionalize(function),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_function_computes_with_new_values(tracer, compiled):
    def function(x, labels, temperature):
        y = sb.softmax(x * 2, temperature=temperature, compiled=compiled)
        return sb.cross_entropy(sb.Policy("f16").cast_to_compute(y), labels, compiled=compiled)

    first, second = (list(map(tensor, inputs("x labels number", (3, 9), seed))) for seed in (0, 1))
    assert_same_bits(TRACERS[tracer](function, *first)(*second), function(*second))


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_step_computes_with_new_values_or_is_refused(tracer, donate):
    opt = sb.adam(0.1)
    first, second = (list(map(tensor, inputs("x x number", (3, 9), seed))) for seed in (0, 1))
    state = opt.init(first[0])
    leaves, structure = optree.tree_flatten(state)

    def step(weight, grad, scale, *leaves):
        return opt.step(weight, grad, structure.unflatten(leaves), lr_scale=scale, donate=donate)[0]

    expected = opt.step(*second[:2], state, lr_scale=second[2])[0]
    with refusal() if tracer in ("jit", "functionalize") else contextlib.nullcontext():
        traced = TRACERS[tracer](step, *first, *copy.deepcopy(leaves))
        assert_same_bits(traced(*second, *leaves), expected)
