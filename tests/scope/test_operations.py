"""Single operations under the scope: their bits, their forms, and the rules that settle ties."""

import contextlib
import copy
import functools
import pathlib
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import samebits as sb
from samebits.torch import reproducible

from support import assert_same_bits, in_turns, some

DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64
NAN, INF = float("nan"), float("inf")


def randn(*shape, dtype=torch.float32):
    return torch.from_numpy(np.random.default_rng(shape).normal(size=shape)).to(dtype)


def with_gradients(function, *arrays):
    leaves = [x.detach().clone().requires_grad_() for x in arrays]
    y = function(*leaves)
    seed = (torch.arange(y.numel()) % 7 - 2).to(y.dtype).view(y.shape)
    return y.detach(), *torch.autograd.grad(y, leaves, seed)


LABELS = torch.tensor([3, 0, -100, 32, 3])
CONVOLUTION = {"stride": 2, "padding": 1, "groups": 2}
LAYERS = {
    "linear": (F.linear, sb.linear, (2, 5, 33), (7, 33), (7,)),
    "strided linear": (
        lambda x, w, b: F.linear(x.transpose(0, 1), w, b),
        lambda x, w, b: sb.linear(x.transpose(0, 1), w, b),
        *[(2, 5, 33), (7, 33), (7,)],
    ),
    "matmul": (torch.matmul, sb.matmul, (3, 1, 5, 33), (2, 33, 4)),
    "layer_norm": (
        lambda x, w, b: F.layer_norm(x, [33], w, b),
        sb.layer_norm,
        (5, 33),
        (33,),
        (33,),
    ),
    "rms_norm": (lambda x, w: F.rms_norm(x, [33], w, 1e-5), sb.rms_norm, (5, 33), (33,)),
    "gelu": (F.gelu, sb.gelu, (5, 33)),
    "gelu by tanh": (nn.GELU("tanh"), functools.partial(sb.gelu, approximate=True), (5, 33)),
    "silu": (F.silu, sb.silu, (5, 33)),
    "sigmoid": (torch.sigmoid, sb.sigmoid, (5, 33)),
    "tanh": (torch.tanh, sb.tanh, (5, 33)),
    "sum": (lambda x: x.sum((0, 2)), lambda x: sb.sum(x, (0, 2)), (5, 3, 33)),
    "embedding": (
        lambda x: F.embedding(LABELS % 4, x),
        lambda x: sb.embedding(x, LABELS % 4),
        (5, 33),
    ),
    "attention": (
        functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True),
        functools.partial(sb.attention, causal=True),
        *[(2, 4, 9, 8), (2, 2, 9, 8), (2, 2, 9, 6)],
    ),
    "conv": (
        functools.partial(F.conv2d, **CONVOLUTION),
        functools.partial(sb.conv, **CONVOLUTION),
        *[(2, 4, 9, 8), (6, 2, 3, 3), (6,)],
    ),
    "cross_entropy": (
        lambda x: F.cross_entropy(x, LABELS, label_smoothing=0.1),
        lambda x: sb.cross_entropy(x, LABELS, label_smoothing=0.1).to(x.dtype),
        (5, 33),
    ),
}


@pytest.mark.parametrize("case", in_turns(LAYERS, DTYPES[:2]), ids=str)
def test_layers_give_the_bits_of_our_functions(case):
    name, dtype = case
    theirs, ours, *shapes = LAYERS[name]
    arrays = [randn(*shape, dtype=dtype) for shape in shapes]
    with reproducible():
        found = with_gradients(theirs, *arrays)
    assert_same_bits(found, with_gradients(ours, *arrays))


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_softmax_gives_the_bits_of_ours(dtype):
    x = randn(33, 5, dtype=dtype)
    with reproducible():
        found = x.softmax(0), x.log_softmax(0)
        assert torch.full([3], -INF).softmax(0).isnan().all()  # As in torch.
    assert_same_bits(found, (sb.softmax(x, axis=0), sb.log_softmax(x, axis=0)))


def packed(layer, x):
    batch = nn.utils.rnn.pack_padded_sequence(x, [2, 5, 3], enforce_sorted=False)
    return nn.utils.rnn.pad_packed_sequence(layer(batch)[0])[0]


def twice(layer, x):
    """The running statistics change between the first pass and its gradient."""
    return layer(x) + layer(x.roll(1, 0) * 2) + layer.running_var.sum().to(x.dtype)


def last(layer, x):
    return layer(x.contiguous(memory_format=torch.channels_last))


IMAGE, SEQUENCE = (3, 4, 9, 8), (5, 3, 4)
MODULES = {
    "batch norm": (lambda: nn.BatchNorm2d(4), IMAGE, twice),
    "batch norm of rows": (lambda: nn.BatchNorm1d(4), (6, 4), twice),
    "frozen batch norm": (lambda: nn.BatchNorm2d(4).eval(), IMAGE, last),
    "channels-last batch norm": (lambda: nn.BatchNorm2d(4), IMAGE, last),
    "instance norm": (lambda: nn.InstanceNorm2d(4, affine=True), IMAGE),
    "group norm": (lambda: nn.GroupNorm(2, 4), IMAGE),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), IMAGE),
    "reflected": (lambda: nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"), IMAGE, last),
    "max pool": (lambda: nn.MaxPool2d(3, 2, 1), IMAGE),
    "average pool": (lambda: nn.AvgPool2d(3, 2, 1, True, False), IMAGE),
    "adaptive pool": (lambda: nn.AdaptiveAvgPool2d((4, 3)), IMAGE),
    "nearest": (lambda: nn.Upsample(scale_factor=2), IMAGE),
    "bilinear": (lambda: nn.Upsample((11, 5), mode="bilinear"), IMAGE),
    "lstm": (lambda: nn.LSTM(4, 6, 2, bidirectional=True), SEQUENCE, packed),
    "gru": (lambda: nn.GRU(4, 6, bias=False), SEQUENCE, lambda layer, x: layer(x)[0]),
    "attention": (lambda: nn.MultiheadAttention(4, 2), SEQUENCE, lambda f, x: f(x, x, x)[0]),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)), SEQUENCE),
}


@pytest.mark.parametrize("case", in_turns(MODULES, DTYPES), ids=str)
def test_modules_agree_with_stock_torch_in_float64(case):
    name, dtype = case
    make, shape, call = (*MODULES[name], lambda layer, x: layer(x))[:3]
    torch.manual_seed(0)
    layer, x = make().to(dtype), randn(*shape, dtype=dtype)

    def run(layer, x):
        y = call(layer, x.requires_grad_())
        y.backward(randn(1, *y.shape, dtype=torch.bfloat16)[0].to(y.dtype))
        return y, x.grad, *(p.grad for p in layer.parameters()), *layer.buffers()

    exact = run(copy.deepcopy(layer).double(), x.to(torch.float64, copy=True))
    with reproducible():
        found = run(layer, x)
    assert (found[0].dtype, found[0].stride()) == (dtype, exact[0].stride())
    for ours, theirs in zip(found, exact, strict=True):
        bound = (4 if dtype.itemsize == 2 else 50) * torch.finfo(dtype).eps
        assert (ours.double() - theirs).norm() <= bound * theirs.double().norm()


def test_batch_norm_of_a_half_with_float32_weights():
    x, layer = randn(*IMAGE, dtype=torch.bfloat16), nn.BatchNorm2d(4)
    with reproducible():
        found, wide = with_gradients(layer, x), with_gradients(layer, x.float())
    assert_same_bits(found, tuple(y.bfloat16() for y in wide))


FORMS = {
    "exp": (),
    "sigmoid": (),
    "pow": (3,),
    "div": (3,),
    "clamp": (-0.5, 0.5),
    "add": (randn(33),),
    "lerp": (randn(5, 33).flip(0), 0.3),
    "addcmul": (randn(33), randn(5, 1)),
    "addmm": (randn(5, 4), randn(4, 33)),
    "cumsum": (1,),
    "index_add": (0, torch.tensor([1, 1, 4]), randn(3, 33)),
    "xlogy": (2.5,),
}


@pytest.mark.parametrize("name", FORMS)
def test_all_forms_and_layouts_of_an_operation_agree(name):
    x, args, function = randn(5, 33), FORMS[name], getattr(torch, name)
    with reproducible():
        expected = function(x, *args)
        found = [function(x, *args, out=torch.empty(0))]
        for own in x.clone(), x.T.contiguous().T, torch.zeros(5, 66)[:, ::2].copy_(x):
            found.append(function(own, *args))
            version = own._version
            assert getattr(own, f"{name}_")(*args) is own
            assert own._version > version
            found.append(own)
        if each := getattr(torch, f"_foreach_{name}", None):
            lists = [[y] if isinstance(y, torch.Tensor) else y for y in (x.clone(), *args)]
            found += each(*lists)
            getattr(torch, f"_foreach_{name}_")(*lists)
            found += lists[0]
    assert_same_bits(found, [expected] * len(found))
    torch.testing.assert_close(expected, function(x, *args))


KINDS = st.sampled_from([*DTYPES[:3], torch.int64, torch.uint8])
OPERANDS = st.builds(lambda dtype, shape: torch.full(shape, 3, dtype=dtype), KINDS, st.just([]))
OPERANDS |= st.builds(lambda dtype: torch.tensor([2, 5], dtype=dtype), KINDS)


@given(OPERANDS, OPERANDS | st.sampled_from([2, 0.75, True]))
def test_type_promotion_is_that_of_torch(a, b):
    for function in torch.add, torch.mul, torch.div, torch.pow, torch.remainder:
        with reproducible():
            found = function(a, b)
        torch.testing.assert_close(found, function(a, b))


@pytest.mark.parametrize("dtype", DTYPES[1:3])
def test_a_number_is_rounded_to_float32_and_never_to_a_half(dtype):
    x = randn(300, dtype=dtype)
    wide, tenth = x.float().numpy(), np.float32(0.1)
    with reproducible():
        found = [x + 0.1, 0.1 - x, x * 0.1, x / 0.1, x + torch.tensor(0.1), x.add(x, alpha=0.1)]
    exact = (
        wide + tenth,
        tenth - wide,
        wide * tenth,
        wide / tenth,
        wide + tenth,
        wide + tenth * wide,
    )
    assert_same_bits(found, [torch.from_numpy(y).to(dtype) for y in exact])


def test_floats_that_an_integer_cannot_hold_saturate():
    x = torch.tensor([NAN, INF, -INF, 1e30, -2.7] * 4)
    with reproducible():
        for dtype in torch.int32, torch.int64:
            low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
            assert x.to(dtype).tolist() == [0, high, low, high, -2] * 4
            assert torch.empty(20, dtype=dtype).copy_(x).tolist() == x.to(dtype).tolist()


@given(st.lists(st.integers(0, 3), min_size=40, max_size=80), st.integers(1, 40))
def test_of_equal_elements_the_first_wins(values, k):
    x, places = torch.tensor(values, dtype=torch.float32), range(len(values))
    falling, rising = (sorted(places, key=lambda i, s=s: s * values[i]) for s in (-1, 1))
    with reproducible():
        assert x.topk(k).indices.tolist() == falling[:k]
        assert x.sort().indices.tolist() == x.argsort().tolist() == rising
        assert x.max(0).indices == x.argmax() == falling[0]
        assert x.kthvalue(k).indices == values.index(values[rising[k - 1]])
        assert x.median(0).indices == values.index(sorted(values)[(len(values) - 1) // 2])


@given(st.lists(st.integers(0, 5), min_size=1, max_size=40))
def test_the_last_write_wins_and_sums_go_in_the_order_of_the_indices(places):
    index, values, start = torch.tensor(places), randn(len(places)) * 1000, randn(6)
    written, sums = start.clone(), torch.zeros(6)
    for i, value in zip(places, values, strict=True):
        written[i] = value
        sums[i] += value
    with reproducible():
        puts = start.index_put([index], values), start.put(index, values)
        puts += start.scatter(0, index, values), start.index_copy(0, index, values)
        adds = start.index_put([index], values, True), start.put(index, values, True)
        adds += start.scatter_add(0, index, values), start.index_add(0, index, values)
    assert_same_bits((puts, adds), ((written,) * 4, (start + sums,) * 4))


def test_a_zeros_sign_does_not_depend_on_its_place():
    x = torch.tensor([0.0, -0.0] * 40)[:-1]
    with reproducible():
        for y in torch.maximum(x, -x), torch.minimum(x, -x), x.relu(), x.clamp(0, 1):
            assert y.signbit()[2:].tolist() == y.signbit()[:-2].tolist()
        assert not any(y.signbit() for y in (x.max(), x.min(), x[1:2].amax(), *x[1:].aminmax()))


@given(st.integers(0, 9), st.integers(1, 70))
def test_a_running_sum_depends_neither_on_padding_nor_on_what_follows(padding, length):
    x = randn(70)
    with reproducible():
        whole, part = x.cumsum(0), F.pad(x[:length], (padding, 0)).cumsum(0)
    assert_same_bits(part[padding:], whole[:length])
    torch.testing.assert_close(whole, x.double().cumsum(0).float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("length", some([1, 2, 37, 400, 4096, 2 * 2039], [37, 400]))
def test_fourier_transforms(length, dtype):
    x = randn(3, length, dtype=dtype)
    with reproducible():
        found = torch.fft.rfft(x)
        back, alone = torch.fft.irfft(found, length), torch.fft.rfft(x[1])
    assert_same_bits(found[1], alone)
    for ours, exact in (found, torch.fft.rfft(x.double())), (back, x):
        assert (ours - exact).norm() <= 20 * torch.finfo(dtype).eps * exact.norm()


def test_a_length_with_a_large_prime_factor_is_refused_at_once():
    with pytest.raises(RuntimeError, match="prime factor above 2048"), reproducible():
        torch.fft.fft(torch.ones(2**17 - 1))


def test_a_multivariate_normal_and_a_matrix_that_is_not_definite():
    def density(root, x):
        covariance = root @ root.mT + torch.eye(9)
        return torch.distributions.MultivariateNormal(torch.zeros(9), covariance).log_prob(x)

    with reproducible():
        found = with_gradients(density, randn(2, 9, 9), randn(5, 1, 9))
        with pytest.raises(torch.linalg.LinAlgError, match="leading minor of order 2"):
            torch.linalg.cholesky(torch.ones(3, 3))
    torch.testing.assert_close(found, with_gradients(density, randn(2, 9, 9), randn(5, 1, 9)))


STOCK_OPTIMIZERS = [
    ("AdamW", {"fused": True, "amsgrad": True}),
    ("AdamW", {"foreach": True}),
    ("Adam", {"fused": True, "weight_decay": 0.1}),
    ("SGD", {"fused": True, "momentum": 0.9}),
    ("Adagrad", {"fused": True}),
    *((name, {"foreach": True}) for name in ("RMSprop", "Adadelta", "Adamax", "NAdam", "RAdam")),
    *((name, {"foreach": True}) for name in ("ASGD", "Rprop")),
    *((name, {}) for name in ("Adafactor", "Muon", "LBFGS")),
]


@pytest.mark.parametrize(("name", "options"), STOCK_OPTIMIZERS, ids=str)
def test_stock_optimizers(name, options):
    def run(**options):
        weight = nn.Parameter(randn(5, 33))
        optimizer = getattr(torch.optim, name)([weight], lr=0.01, **options)

        def closure():
            optimizer.zero_grad()
            (loss := (weight - 1).square().sum()).backward()
            return loss

        for _ in range(3):
            optimizer.step(closure)
        return weight.detach()

    with reproducible():
        found = run(**options)
        if "fused" in options or name == "AdamW":
            plain = {k: x for k, x in options.items() if k not in ("fused", "foreach")}
            assert_same_bits(found, run(**plain))
    stock = run(**options)
    moved = (stock - randn(5, 33)).norm()
    assert (found - stock).norm() < (0.05 if name == "Muon" else 1e-3) * moved


@pytest.mark.parametrize("foreach", [False, True])
def test_clipping(foreach):
    weights = [torch.zeros(n) for n in (5, 300)]
    for weight in weights:
        weight.grad = randn(len(weight))
    exact = torch.cat([x.grad for x in weights]).double()
    with reproducible():
        norm = nn.utils.clip_grad_norm_(weights, 2.0, foreach=foreach)
    torch.testing.assert_close(norm, exact.norm().float())
    clipped = torch.cat([x.grad for x in weights])
    torch.testing.assert_close(clipped, (2 * exact / exact.norm()).float())


@pytest.mark.parametrize(
    "work",
    [
        lambda: randn(3, 4) @ randn(5, 4),
        lambda: F.linear(randn(3, 4), randn(5, 4, dtype=torch.bfloat16)),
        lambda: randn(3).add_(randn(2, 3), alpha=2),
        lambda: torch.arange(3).div_(2),
        lambda: F.layer_norm(randn(3, 4), [3]),
        lambda: F.cross_entropy(randn(2, 4), torch.tensor([1, 4])),
        lambda: randn(3).index_add(0, torch.tensor([1, 1, 3]), randn(3)),
        lambda: randn(3, 4).sum(2),
        lambda: torch.multinomial(torch.tensor([0.5, NAN]), 1),
        lambda: randn(3).normal_(0, -1),
        lambda: randn(3).uniform_(-3e38, 3e38),
        lambda: torch.randperm(300, dtype=torch.uint8),
        lambda: with_gradients(lambda x: F.leaky_relu_(x * 1, -0.5), randn(3)),
        lambda: with_gradients(lambda x: F.elu_(x * 1, -0.5), randn(3)),
        lambda: nn.GRUCell(3, 4)(randn(2, 3), randn(5, 4)),
        lambda: F.binary_cross_entropy(torch.full([2], 0.5), torch.tensor([0.0, 2.0])),
        lambda: F.cross_entropy(randn(2, 4), randn(2)),
        lambda: F.nll_loss(randn(2, 4, 3, 3), torch.ones(2, 2, 2).long()),
        lambda: F.ctc_loss(randn(5, 2, 3), torch.ones(2, 2).long(), [5], [2]),
        lambda: F.ctc_loss(randn(5, 2, 3), torch.ones(1).long(), [5, 5], [2, 2]),
        lambda: F.embedding_bag(torch.tensor([0, 1]), randn(3, 2), torch.tensor([0, 3])),
        lambda: F.embedding_bag(torch.tensor([[0, -1]]), randn(3, 2)),
        lambda: F.bilinear(randn(2, 3), randn(2, 4), randn(5, 4, 3)),
        lambda: torch.cdist(randn(3, 1), randn(3, 4), 1),
        lambda: F.pdist(randn(3, 4, 2)),
        lambda: randn(3).index_add(0, torch.tensor([True, True]), randn(2)),
        lambda: randn(3).scatter_reduce(0, torch.tensor([0, 0]), randn(2), "most"),
        lambda: F.pad(randn(1, 3), (3, 0), "reflect"),
        lambda: F.max_unpool2d(randn(1, 1, 1), torch.full((1, 1, 1), -1), 2),
        lambda: F.conv_transpose1d(randn(1, 2, 3), randn(2, 2, 1), randn(1)),
        lambda: F.conv_transpose1d(randn(1, 2, 3), randn(2, 2, 1), output_padding=1),
    ],
)
def test_what_torch_rejects_is_rejected(work):
    for scope in contextlib.nullcontext, reproducible:
        with pytest.raises((RuntimeError, IndexError)), scope():
            work()


def bag_gradient(table):
    bags = torch.tensor([0, 1, 1]), torch.tensor([0, 3])
    return with_gradients(lambda x: F.embedding_bag(bags[0], x, bags[1], mode="max"), table)


def resized(mode, *factors, **options):
    x = randn(1, 1, *[4] * len(factors))
    return F.interpolate(x, scale_factor=factors, mode=mode, **options)


LAST = randn(*IMAGE).contiguous(memory_format=torch.channels_last)
CORNERS = [
    lambda: torch.zeros(1).scatter_reduce(0, torch.tensor([0, 0]), torch.tensor([1.0, 2]), "max"),
    lambda: bag_gradient(torch.tensor([[0.0, 1, 3], [-1, 2, 3]])),
    lambda: resized("linear", 1.2),
    lambda: resized("nearest", 1.1, 2.2),
    lambda: resized("bilinear", 1.1, 1.7),
    lambda: resized("bilinear", 0.6, 1.1, antialias=True),
    lambda: resized("bicubic", 1.1, 0.6, antialias=True),
    lambda: F.ctc_loss(randn(5, 1, 3) * NAN, torch.ones(1, 2).long(), [5], [2], zero_infinity=True),
    lambda: F.grid_sample(randn(1, 1, 3, 3), torch.full((1, 1, 1, 2), NAN), align_corners=True),
    lambda: torch.tensor([0, 1e30, 1e30, 1e30]).cumprod(0),
    lambda: [torch.linalg.qr(randn(4, 3) * size).Q.contiguous() for size in (1e-25, 1e20)],
    lambda: F.hardtanh(torch.tensor([0, 5])),
    lambda: torch.ldexp(torch.tensor([1e-30]), torch.tensor([150])),
    lambda: torch.ldexp(torch.tensor([0, 0.55], dtype=torch.float64), torch.tensor([1100, 1024])),
    lambda: torch.cdist(torch.tensor([[1.7e9, 1], [INF, 0]]), torch.tensor([[1.7e9, 5], [1, 0]])),
    lambda: F.nll_loss(randn(2, 4), torch.tensor([1, 3], dtype=torch.uint8)),
    lambda: F.cross_entropy(randn(4), torch.tensor([1])),
    lambda: F.embedding_bag(torch.tensor([1]), randn(3, 2), torch.zeros(0).long()),
    lambda: randn(3).abs().polygamma_(1),
    lambda: F.cross_entropy(randn(2, 4), torch.tensor([1, 3], dtype=torch.uint8)),
    lambda: with_gradients(torch.cdist, randn(5, 8) + 100, randn(5, 8) + 100)[:2],
    lambda: torch.maximum(randn(4, 3).T[:, None], randn(3, 2, 4)),
    lambda: F.dropout(LAST * 0),
    lambda: F.conv2d(randn(*IMAGE), LAST[:, :, :2, :2].clone()),
    lambda: with_gradients(nn.MaxPool2d(2), LAST),
    lambda: with_gradients(nn.MaxPool2d(3, 2), randn(5, 600, 600)),
    lambda: F.scaled_dot_product_attention(*[LAST[..., :3].transpose(1, 2)] * 2, randn(3, 9, 4, 2)),
]


@pytest.mark.parametrize("work", CORNERS)
def test_corners_have_the_values_and_the_strides_of_stock_torch(work):
    with reproducible():
        found = work()
    torch.testing.assert_close(found, work(), equal_nan=True, check_stride=True)


@pytest.mark.parametrize(
    ("work", "value", "expected"),
    [
        (lambda x: with_gradients(lambda y: F.relu6(y).sum(), x)[1], NAN, -2),
        (lambda x: with_gradients(lambda y: F.softshrink(y).sum(), x)[1], NAN, -2),
        (lambda x: x % 1e-10, 1e300, 1e300 % 1e-10),
        (lambda x: x // -0.1, 1.0, 1.0 // -0.1),
        (lambda x: (-torch.complex(x, x)).imag.signbit(), 0.0, True),
        (lambda x: (x.bfloat16() - x.bfloat16()).signbit(), INF, False),
        (lambda x: torch.ones(()).copysign(x - x), INF, 1),
    ],
)
def test_an_element_does_not_depend_on_its_position(work, value, expected):
    with reproducible():
        assert work(torch.full([67], value, dtype=torch.float64)).tolist() == [expected] * 67


def test_a_distance_does_not_depend_on_the_batch():
    x = randn(30, 8) + 100
    with reproducible():
        assert_same_bits(torch.cdist(x, x)[:5, :3], torch.cdist(x[:5], x[:3]))
        assert not torch.cdist(x, x).diagonal().any()
        close = torch.stack([x, x * 1e-4 + 100]).repeat(1, 3, 1)  # More pairs than a block has.
        assert_same_bits(torch.vmap(torch.cdist)(close, close), torch.cdist(close, close))


@pytest.mark.parametrize("arguments", some(["--samples=1 nn.*", "*"], ["--samples=1 nn.*"]))
def test_torchs_own_samples_are_right_or_refused(arguments):
    script = pathlib.Path(__file__).parents[2] / "benchmarks/operators.py"
    output = subprocess.run([sys.executable, script, *arguments.split()], stdout=subprocess.PIPE)
    assert output.returncode == 0, output.stdout.decode()
    right, refused, _ = map(int, output.stdout.splitlines()[-1].split()[1::2])
    assert right > 0.95 * (right + refused)


def test_causal_attention_whose_keys_and_values_have_different_heads():
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, heads, 5, 8, generator=generator) for heads in (4, 2, 1))
    attend = functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(reproducible()(attend)(q, k, v), attend(q, k, v))
