"""Opening and closing the scope, its refusals, and torch's other machinery within it."""

import concurrent.futures
import contextlib
import copy
import functools
import io
import os
import sys
import threading

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import samebits as sb
import samebits.torch
from samebits.arrays.torch_modes import unwatched
from samebits.torch import reproducible

from support import assert_same_bits, flushing

OPTIMIZERS = sys.modules["torch.optim.optimizer"]
X = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))


def is_in_scope():
    is_ours = torch.equal(X.sigmoid(), sb.sigmoid(X))
    try:
        torch.special.i0(X)
    except NotImplementedError:
        assert is_ours
        return True
    return False


def settings():
    return (
        _get_current_dispatch_mode_stack(),
        torch._C._dispatch_tls_local_include_set().raw_repr(),
        torch._C._dispatch_tls_local_exclude_set().raw_repr(),
        torch.backends.mha.get_fastpath_enabled(),
        torch._C._get_graph_executor_optimize(),
        OPTIMIZERS._get_foreach_kernels_supported_devices(),
        torch._dynamo.eval_frame._stance.stance,
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
    )


def network():
    torch.manual_seed(0)
    layers = nn.Linear(64, 32), nn.LayerNorm(32), nn.GELU(), nn.Dropout(0.2), nn.Linear(32, 5)
    return nn.Sequential(*layers)


def gradients(model, forward=None):
    loss = F.cross_entropy((forward or model)(X.clone().requires_grad_()), torch.arange(8) % 5)
    loss.backward()
    return [loss.detach(), *(p.grad for p in model.parameters())]


def test_it_nests_decorates_and_leaves_nothing_changed():
    before, stock = settings(), gradients(network())
    decorated = reproducible()(is_in_scope)
    with reproducible():
        with reproducible():
            assert decorated()
        assert is_in_scope()
        model = network()
        gradients(model)
        samebits.torch.AdamW(model.parameters()).step()
    assert decorated()
    with pytest.raises(NotImplementedError), reproducible():
        torch.linalg.eigh(X @ X.T)
    assert not is_in_scope()
    assert settings() == before
    assert_same_bits(gradients(network()), stock)


def test_it_holds_for_its_own_thread():
    found = []
    with reproducible():
        for target in is_in_scope, reproducible()(is_in_scope):
            thread = threading.Thread(target=lambda target=target: found.append(target()))
            thread.start()
            thread.join()
        assert is_in_scope()
    assert found == [False, True]


def test_a_refusal_names_the_operation_the_line_and_a_remedy_that_works():
    square = (X @ X.T).requires_grad_()

    def work():
        values = torch.linalg.eigvalsh(square)
        return torch.autograd.grad(values.sum(), square)

    with pytest.raises(NotImplementedError) as caught, reproducible():
        work()
    message = str(caught.value)
    assert f'File "{__file__}", line {work.__code__.co_firstlineno + 1}' in message
    assert "values = torch.linalg.eigvalsh(square)" in message
    assert 'reproducible(allow=["_linalg_eigh"])' in message
    for name in "_linalg_eigh", "linalg.eigh", "aten::linalg_eigh", torch.ops.aten.linalg_eigh:
        with reproducible(allow=[name]), reproducible():
            torch.testing.assert_close(work()[0], torch.eye(8))
            assert is_in_scope()


def test_an_allowed_operation_is_torchs_own():
    stock = X.exp(), F.layer_norm(X, [64])
    with reproducible():
        assert not any(map(torch.equal, (X.exp(), F.layer_norm(X, [64])), stock))
    with reproducible(allow=["exp", "layer_norm", "native_layer_norm"]):
        assert_same_bits((X.exp(), F.layer_norm(X, [64])), stock)


@torch.library.custom_op("scope_test::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@pytest.mark.parametrize(
    ("work", "name"),
    [
        (lambda: twice(X), "scope_test::twice"),
        (lambda: torch.special.i0(torch.arange(4)), "i0"),
        (lambda: torch.arange(4).mode(), "mode"),
        (lambda: torch.poisson(X.abs()), "poisson"),
        (lambda: torch.complex(X, X).exp(), "exp on torch.complex64"),
        (lambda: torch.cond(X[0, 0] > 0, torch.exp, torch.sin, [X]), "higher_order::cond"),
        (lambda: X.to_sparse(), "_to_sparse"),
        (lambda: X.polygamma(2), "polygamma of an order above 1"),
    ],
)
def test_what_we_cannot_vouch_for_is_refused(work, name):
    with pytest.raises(NotImplementedError, match=f"cannot make {name} give"), reproducible():
        work()
    with reproducible(allow=name.split()[0]):
        work()


def test_bad_uses_name_their_cause():
    with pytest.raises(ValueError, match="such as 'linalg_eigh'"):
        reproducible(allow=["linalg_eighh"])
    with pytest.raises(TypeError, match="allow takes names"):
        reproducible(allow=[torch.linalg.eigh])
    with pytest.raises(TypeError, match="with brackets"):
        reproducible(lambda: None)
    with pytest.raises(RuntimeError, match="set_flush_denormal"), flushing(), reproducible():
        X + X


@pytest.mark.parametrize(
    "work",
    [
        torch.exp,
        torch.sigmoid,
        lambda x: x.clone().mul_(x)[0],
        lambda x: (y := x.clone(), y[0].exp_())[0],
        lambda x: (x @ x.T).T,
        lambda x: x[[0, 0, 1]],
        lambda x: torch._foreach_sin([x, x])[1],
        lambda x: x.expand(3, 8, 64),
        lambda x: x.expand(3, 8, 64).mT,
        lambda x: checkpoint(lambda y: F.dropout(y).view(-1), x, use_reentrant=True).view(4, -1),
        lambda x: torch.cat([x, x]).split(3)[1],
        lambda x: checkpoint(F.dropout, x, use_reentrant=True),
        lambda x: checkpoint(F.dropout, x, use_reentrant=False),
    ],
)
def test_a_backward_pass_outside_the_scope_is_an_error(work):
    x = X.clone().requires_grad_()
    with reproducible():
        y = work(x)
    with pytest.raises(RuntimeError, match="backward pass runs outside"):
        y.sum().backward()
    assert x.grad is None
    with reproducible():
        y = work(x)
    with reproducible():
        y.sum().backward()
    assert x.grad.any()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("drop", [F.dropout, F.dropout1d, lambda x: x * torch.rand_like(x)])
def test_a_checkpoint_from_outside_is_not_recomputed_within(drop, reentrant):
    torch.manual_seed(8675)  # No scope has drawn from it.
    y = checkpoint(drop, X.clone().requires_grad_(), use_reentrant=reentrant)
    assert reproducible()(is_in_scope)()
    with pytest.raises(RuntimeError, match="built outside"), reproducible():
        y.sum().backward()


@reproducible()
def test_a_checkpoint_may_return_a_view():
    x = torch.ones(8, requires_grad=True)
    y = checkpoint(lambda x: F.dropout(x).view(2, 4), x, use_reentrant=True).flatten()
    y.sum().backward()
    assert y.any()
    assert_same_bits(x.grad, y)


def test_a_graph_may_begin_outside_or_in_another_thread():
    x = X.clone().requires_grad_()
    doubled = x * 2

    @reproducible()
    def forward():
        return checkpoint(torch.square, doubled, use_reentrant=True)

    with reproducible(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        (slope,) = torch.autograd.grad(doubled.square().sum(), x, create_graph=True)
        pool.submit(forward).result().sum().backward()
    assert_same_bits([slope, x.grad], [8 * X] * 2)


@pytest.mark.parametrize("scope", [reproducible, lambda: samebits.torch.record(os.devnull)])
@pytest.mark.parametrize("write", [lambda x: torch._foreach_add_([x], 1), lambda x: x.exp_()])
def test_autograd_sees_a_write_to_what_it_saved(scope, write):
    x, factor = X.clone().requires_grad_(), X.clone()
    with scope():
        loss = (x * factor).sum()
        write(factor)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_number_that_was_seen_among_fake_tensors_stays_real():
    with reproducible():
        with FakeTensorMode():
            assert torch.normal(0.125, 0.375, [3]).shape == (3,)
        assert torch.ones(3).clamp(max=0.125).tolist() == [0.125] * 3


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_bits_and_the_same_dropout(reentrant):
    with reproducible():
        expected, model = gradients(network()), network()
        forward = functools.partial(checkpoint, model, use_reentrant=reentrant)
        assert_same_bits(gradients(model, forward), expected)


def test_compile_gives_the_bits_of_eager():
    model = network()
    compiled = torch.compile(model, backend="aot_eager")
    compiled(X)  # What was compiled outside is not used within.
    with reproducible():
        model.load_state_dict(network().state_dict())
        assert_same_bits(gradients(model, compiled), gradients(network()))
    with pytest.raises(RuntimeError, match="cannot be opened within"):
        torch.compile(reproducible()(lambda x: x.exp()), backend="eager")(X)
    torch.compiler.reset()


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_scripted_and_exported_models_give_the_bits_of_eager():
    with reproducible():
        model = network().eval()
        for other in torch.jit.script(model), torch.export.export(model, (X,)).module():
            assert_same_bits([other(X) for _ in range(3)], [model(X)] * 3)


def test_stock_optimizers_take_the_same_way_on_every_device(monkeypatch):
    def stepped():
        with reproducible():
            optimizer = torch.optim.ASGD([weight := X.clone()])
            weight.grad = X.flip(0)
            optimizer.step()
        return weight

    expected = stepped()
    monkeypatch.setattr(OPTIMIZERS, "_get_foreach_kernels_supported_devices", lambda: ["cpu"])
    assert_same_bits(stepped(), expected)


def test_inference_mode_and_no_grad_give_the_bits_of_a_training_pass():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(64, 4, 32, 0.0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1), X.view(2, 4, 64)
    hidden = torch.tensor([[False] * 4, [False, False, True, True]])
    with reproducible():
        expected = model(x, src_key_padding_mask=hidden)
        for mode in torch.no_grad, torch.inference_mode:
            with mode():
                assert_same_bits(model.eval()(x, src_key_padding_mask=hidden), expected)


def test_hiding_our_own_operations_from_a_mode_does_not_turn_autocast_on():
    with reproducible(), unwatched():
        assert (X @ X.T).dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_casts_as_without_the_scope(dtype):
    model, image, kernel = network().eval(), X.view(1, 2, 16, 16), X[:1, :18].view(1, 2, 3, 3)
    cells = nn.GRU(64, 4), nn.LSTMCell(64, 4)

    def work():
        with torch.autocast("cpu", dtype):
            heads = X.view(1, 2, 4, 64)
            attended = F.scaled_dot_product_attention(heads, heads, heads)
            others = F.conv2d(image, kernel), attended, model(X), X.exp(), *(f(X)[0] for f in cells)
            return [model[0](X), X @ X.T, *others]

    with reproducible():
        found = work()
    for ours, stock in zip(found, work(), strict=True):
        torch.testing.assert_close(ours, stock, rtol=0.02, atol=0.02)
    halves = [x.to(dtype) for x in (X, model[0].weight, model[0].bias)]
    assert_same_bits(found[:2], [sb.linear(*halves), sb.matmul(halves[0], halves[0].T)])


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_and_shrinks_as_without_the_scope(fused):
    def run():
        model = copy.deepcopy(start)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
        scaler, scales = torch.amp.GradScaler("cpu", 2.0**22, backoff_factor=1 / 64), []
        for _ in range(4):
            with torch.autocast("cpu", torch.float16):
                loss = F.cross_entropy(model(X), torch.arange(8) % 5)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scales.append(scaler.get_scale())
        return scales, list(model.parameters())

    start = network().eval()
    with reproducible():
        scales, weights = run()
    assert scales == [2.0**16] * 4
    assert not torch.equal(weights[0], start[0].weight)
    torch.testing.assert_close((scales, weights), run(), rtol=0, atol=1e-3)


def test_apply_policy_and_our_optimizer():
    with reproducible():
        model = samebits.torch.apply_policy(network(), sb.Policy.parse("p=f32,c=bf16,o=f32"))
        by_hand = sb.linear(*(x.bfloat16() for x in (X, model[0].weight, model[0].bias)))
        seen = []
        model[0].register_forward_hook(lambda module, x, y: seen.append(y))
        found = gradients(model)
    assert_same_bits(seen[0], by_hand)
    stepped = []
    for scope, compiled in (
        (contextlib.nullcontext, True),
        (reproducible, True),
        (reproducible, False),
    ):
        weights = [p.detach().bfloat16() for p in model.parameters()]
        for weight, grad in zip(weights, found[1:], strict=True):
            weight.grad = grad.bfloat16()
        with scope():
            samebits.torch.AdamW(weights, 0.1, weights="stochastic", compiled=compiled).step()
        stepped.append(weights)
    assert_same_bits(stepped[1:], stepped[:1] * 2)


@pytest.mark.parametrize("compiled", [False, True])
def test_our_own_functions_keep_their_bits(compiled):
    def work():
        x = X.clone().requires_grad_()
        y = sb.softmax(sb.gelu(sb.layer_norm(x, compiled=compiled), compiled=compiled))
        return y, *torch.autograd.grad(y, x, X)

    with reproducible():
        found = work()
    assert_same_bits(found, work())


def test_torch_func_gives_each_samples_own_gradient():
    model = network().eval()
    weights = dict(model.named_parameters())

    def loss(weights, x):
        return torch.func.functional_call(model, weights, x).square().sum()

    with reproducible():
        found = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, X)
        alone = torch.autograd.grad(loss(weights, X[3]), list(weights.values()))
    assert_same_bits([x[3] for x in found.values()], list(alone))


def test_second_derivatives():
    def penalty():
        x = X.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.norm(), model[0].weight)

    model = network().eval()
    with reproducible():
        found = penalty()
    torch.testing.assert_close(found, penalty(), rtol=1e-4, atol=1e-5)


def test_other_modes_see_what_they_would_without_it():
    counter, scope = FlopCounterMode(display=False), reproducible()
    for outer, inner in (counter, scope), (scope, counter):
        with outer, inner:
            found = torch.mm(X, X.T)
        assert counter.get_total_flops() == 2 * 8 * 64 * 8
        assert_same_bits(found, sb.matmul(X, X.T))


def test_models_are_made_on_meta_copied_saved_and_loaded():
    with reproducible():
        with torch.device("meta"):
            empty = network()
            assert empty(torch.ones(3, 64)).shape == (3, 5)
        model, file = network(), io.BytesIO()
        torch.save(copy.deepcopy(model).state_dict(), file)
        empty.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)
        assert_same_bits(empty.eval()(X), model.eval()(X))
