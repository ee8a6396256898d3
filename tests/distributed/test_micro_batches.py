"""`micro_batches` in one process: its arithmetic, its draws and its refusals."""

import concurrent.futures
import contextlib
import copy
import itertools

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import samebits as sb
from samebits.torch import AdamW, micro_batches, reproducible
from samebits.torch.batches.sums import Sum
from samebits.torch.sharding import RowSplit

X = torch.randn(7, 5, 4, generator=torch.Generator().manual_seed(0))


def mean_of(terms, **options):
    """What the loop makes of these gradients. None stands for one that is missing."""
    like = next(x for x in terms if x is not None)
    model = nn.ParameterList([torch.zeros_like(like), torch.zeros(1), torch.zeros(())])
    for name, value in options.items():
        setattr(model[0], name, value)
    for i in micro_batches(model, len(terms)):
        model[2].backward()
        if terms[i] is not None:
            model[0].backward(terms[i])
    assert model[1].grad is None
    return model[0].grad


@hypothesis.given(
    st.lists(st.none() | st.integers(-20, 12), max_size=9),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]),
    st.integers(0, 99),
)
def test_the_mean_is_added_in_order_and_rounded_once(sizes, dtype, seed):
    rng = np.random.default_rng(seed)
    terms = [
        n if n is None else torch.tensor(rng.normal(size=50) * 2.0**n).to(dtype)
        for n in [*sizes, 0]
    ]
    total = np.zeros(50, np.float64 if dtype is torch.float64 else np.float32)
    for term in terms:
        total += 0 if term is None else term.double().numpy().astype(total.dtype)
    assert sb.digest(mean_of(terms)) == sb.digest(torch.tensor(total / len(terms)).to(dtype))


def test_halves_do_not_overflow_or_stall_on_the_way():
    assert mean_of([torch.tensor(6e4).half()] * 3) == 6e4
    terms = [torch.tensor(x).bfloat16() for x in (256.0, 1.0, 1.0, 0.0)]
    assert mean_of(terms) == 64.5
    assert mean_of(terms[:2], grad_dtype=torch.float32).item() == 128.5


def test_complex_and_empty_parameters():
    assert mean_of([torch.tensor(1 + 2j), torch.tensor(2 + 7j), None]) == 1 + 3j
    assert mean_of([torch.ones(0, 3)] * 2).shape == (0, 3)


def test_a_gradient_is_laid_out_as_its_parameter():
    term = X[None].contiguous(memory_format=torch.channels_last)
    found = mean_of([term, term])
    assert (found.stride(), found.equal(term)) == (term.stride(), True)


@hypothesis.given(st.integers(0, 9), st.integers(0, 5), st.integers(1, 4), st.integers(1, 3))
def test_the_slices_of_a_shard_make_it_up(rows, columns, parts, copies):
    term = torch.arange(1.0, rows * columns + 1).view(rows, columns)
    layout = RowSplit(parts=parts)
    own = Sum(term.shape, term.device, term.dtype, term.dtype, layout, term)
    slices = own.take_slices(parts * copies)
    for part in range(parts):
        joined = slices[part::parts].flatten()
        assert joined[joined > 0].equal(term[layout.rows(rows, part)].flatten())
        assert joined[: own.shard(part).numel()].all()


def test_it_is_the_gradient_of_the_whole_batch():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    (wide := copy.deepcopy(model).double())(X.double()).square().mean().backward()
    for i in micro_batches(model, 7):
        for half in model(X[i]).square().chunk(2, -1):
            (half.mean() / 2).backward(retain_graph=True)
        assert all(x.grad is None for x in model.parameters())
    for found, expected in zip(model.parameters(), wide.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad.float())


def draws(count, spent=0):
    found, model = [], nn.ParameterList([torch.ones(())])
    for _ in micro_batches(model, count):
        found.append(torch.rand(2 + spent)[:2].tolist())
        model[0].backward()
    return found, torch.get_rng_state().tolist()


def test_draws_depend_on_the_step_and_the_index_alone():
    torch.manual_seed(0)
    (first, state), (second, _) = draws(4), draws(4)
    assert len({*map(tuple, first + second)}) == 8
    torch.manual_seed(0)
    assert draws(2, spent=9) == (first[:2], state)


def test_draws_of_micro_batches_are_uniform_and_unrelated():
    torch.manual_seed(0)
    found = np.array(draws(2000)[0])
    assert abs(found.mean() - 0.5) < 0.02
    assert abs(np.corrcoef(found[1:, 0], found[:-1, 0])[0, 1]) < 0.08


def test_running_statistics_move_once_by_the_mean_of_the_micro_batches():
    model = nn.Sequential(
        nn.BatchNorm1d(4, momentum=0.25), nn.BatchNorm1d(4).eval(), nn.BatchNorm1d(4)
    )
    for i in micro_batches(model, 7):
        model[:2](X[i]).sum().backward()
    torch.testing.assert_close(model[0].running_mean, 0.25 * X.mean((0, 1)))
    torch.testing.assert_close(model[0].running_var, 0.75 + 0.25 * X.var(1).mean(0))
    assert [x.num_batches_tracked for x in model] == [1, 0, 0]
    assert model[2].running_var.tolist() == [1] * 4


@pytest.mark.parametrize("way", ["break", "raise", "zip"])
def test_a_loop_that_is_left_changes_nothing(way, caplog):
    model, state = nn.BatchNorm1d(4), torch.get_rng_state()
    before = sb.digest(dict(model.state_dict()))

    kept = micro_batches(model, 3)  # As a progress bar keeps it.

    def run():
        for _, i in zip(range(3), kept, strict=False):
            model(X[i]).sum().backward()
            if i == 1 and way == "break":
                break
            if i == 1 and way == "raise":
                raise KeyError

    try:
        run()
    except KeyError:
        assert way == "raise"
    assert (model.weight.grad, sb.digest(dict(model.state_dict()))) == (None, before)
    assert torch.get_rng_state().equal(state)
    assert "left before its end" in caplog.text
    model(X[0]).sum().backward()
    assert model.bias.grad.tolist() == [5] * 4


@pytest.mark.parametrize("make", [AdamW, torch.optim.SGD])
def test_no_step_while_a_loop_is_open(make):
    model, other = nn.Linear(4, 1), nn.Linear(4, 1)
    loop = iter(micro_batches(model, 2))
    model(X[next(loop)]).sum().backward()
    make(other.parameters()).step()
    with pytest.raises(RuntimeError, match=r"Call optimizer.step\(\) after it"):
        make(model.parameters()).step()
    with pytest.raises(ValueError, match="An earlier loop over micro_batches is still open"):
        next(iter(micro_batches(model, 2)))
    with pytest.raises(RuntimeError, match="has not ended"):
        next(loop)


def test_an_old_gradient_must_be_zero():
    model = nn.Linear(4, 1)
    model(X).sum().backward()
    with pytest.raises(ValueError, match="'weight' already has a gradient"):
        next(iter(micro_batches(model, 1)))
    model.zero_grad(set_to_none=False)
    for _ in micro_batches(model, 1):
        model.bias.sum().backward()
    assert (model.weight.grad.tolist(), model.bias.grad.tolist()) == ([[0] * 4], [1])
    model.zero_grad(set_to_none=False)
    next(iter(micro_batches(model, 1)))
    assert model.weight.grad is None  # An optimizer would take a zero for a gradient.


def releasing():
    model = nn.Embedding(3, 4)
    model.optimizer = AdamW(model.parameters(), release_gradients=True)
    return model


REFUSED = {
    "'weight' is sparse": lambda: nn.Embedding(3, 4, sparse=True),
    "'weight' changed in a micro-batch": lambda: nn.Embedding(3, 4, max_norm=0.01),
    "'weight_u' changed": lambda: nn.utils.spectral_norm(nn.Embedding(3, 4)),
    "'1' is a SyncBatchNorm": lambda: nn.Sequential(nn.Embedding(3, 4), nn.SyncBatchNorm(4)),
    "release_gradients": releasing,
    "'1.weight' has no shape yet": lambda: nn.Sequential(nn.Embedding(3, 4), nn.LazyLinear(2)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    model = REFUSED[message]()
    before = sb.digest(list(model.buffers()))
    with pytest.raises((RuntimeError, ValueError), match=message):  # noqa: PT012
        for _ in micro_batches(model, 2):
            model(torch.arange(3)).sum().backward()
    assert all(x.grad is None for x in model.parameters())
    assert sb.digest(list(model.buffers())) == before


WRITES = [
    ("parameter 'frozen'", lambda model: model.frozen.data.lerp_(X[0].to(model.frozen), 0.5)),
    ("parameter 'frozen'", lambda model: model.frozen.neg_()),
    ("parameter 'wide'", lambda model: model.wide.data.mul_(0.5)),
    ("parameter 'wide'", lambda model: model.wide.data.neg_()),
    ("parameter 'bias'", lambda model: model.bias.data.add_(1)),
    ("parameter 'frozen'", lambda model: setattr(model, "frozen", nn.Parameter(X[0]))),
    ("parameter 'new'", lambda model: setattr(model, "new", nn.Parameter(X[0]))),
    ("buffer 'unset'", lambda model: setattr(model, "unset", X[0])),
    ("buffer 'set'", lambda model: setattr(model, "set", None)),
    ("buffer 'set'", lambda model: model.set.data.add_(1)),
    ("buffer 'new'", lambda model: model.register_buffer("new", X[0])),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex128])
@pytest.mark.parametrize(("what", "write"), WRITES)
def test_every_way_to_change_the_model_is_refused(what, write, dtype):
    model = nn.Linear(4, 1)
    model.frozen = nn.Parameter(X[1].to(dtype, copy=True), requires_grad=False)
    model.wide = nn.Parameter(torch.ones(512, 2, dtype=dtype).T)
    model.register_buffer("unset", None)
    model.register_buffer("set", torch.zeros(1))
    with pytest.raises(RuntimeError, match=f"The {what} changed in a micro-batch"):  # noqa: PT012
        for i in micro_batches(model, 3):
            model(X[i]).sum().backward()
            if i == 1:
                write(model)
    assert (model.weight.grad, model._buffers) == (None, {"unset": None, "set": 0})


@pytest.mark.parametrize("scope", [contextlib.nullcontext, reproducible])
@pytest.mark.parametrize("kind", [nn.Buffer, lambda x: nn.Parameter(x, requires_grad=False)])
def test_tensors_of_any_kind_may_stand_by(kind, scope):
    model = nn.Linear(4, 1)
    with torch.inference_mode():
        model.inferred = kind(X + 1)
    huge = torch.sparse_coo_tensor([[0], [0]], [1.0], (2**20, 2**20), check_invariants=True)
    others = X.to("meta"), X > 0, X.mT, X.to(torch.float8_e4m3fn), X.cfloat().conj(), huge
    for i, x in enumerate([*others, TwoTensor(X.clone(), X.clone())]):
        setattr(model, f"other{i}", kind(x))

    def step(write):
        with scope():
            for i in micro_batches(model, 2):
                model(X[i]).sum().backward()
                write()

    with pytest.raises(RuntimeError, match="'other6' changed in a micro-batch"):
        step(model.other6.neg_)
    step(list)
    assert model.bias.grad == 5


@pytest.mark.parametrize("ahead", [list, lambda loop: (i for i, _ in itertools.pairwise(loop))])
def test_reading_ahead_is_refused(ahead):
    model = nn.Linear(4, 1)
    with pytest.raises(RuntimeError, match="Micro-batch 0 gave no gradient"):  # noqa: PT012
        for i in ahead(micro_batches(model, 3)):
            model(X[i]).sum().backward()


def test_each_pass_over_it_is_a_step():
    model = nn.Linear(4, 1)
    indices = micro_batches(model, 2)
    for size in 1, 2:
        model.zero_grad()
        for i in indices:
            model(X[i, :size]).sum().backward()
        assert model.bias.grad == size


@pytest.mark.parametrize(
    "make", [lambda: nn.BatchNorm1d(4), lambda: nn.utils.spectral_norm(nn.Linear(4, 4))]
)
def test_a_model_that_the_loop_was_not_given_may_not_change(make):
    model, other = nn.Linear(4, 4), nn.Sequential(make())

    def step():
        for i in micro_batches(model, 2):
            other(model(X[i])).sum().backward()

    with pytest.raises(RuntimeError, match=r"(mean|u)' of a \w+ that the loop was not given"):
        step()
    other.eval()
    step()
    assert not nn.modules.module._has_any_global_hook()


def test_another_thread_may_run_another_model():
    model = nn.Linear(4, 4)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for i in micro_batches(model, 2):
            model(pool.submit(nn.BatchNorm1d(4), X[i]).result()).sum().backward()
    assert model.bias.grad.tolist() == [5] * 4


@pytest.mark.parametrize("as_module", [False, True])
def test_a_compiled_model_is_compiled_once(as_module):
    model, graphs = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), []
    compiled = torch.compile(
        model if as_module else lambda x: model(x),
        backend=lambda graph, _: graphs.append(graph) or graph.forward,
        fullgraph=True,
    )
    for _ in range(3):
        model.zero_grad()
        for i in micro_batches(model, 2):
            compiled(X[i]).sum().backward()
    assert len(graphs) == 1


def test_a_cache_may_change():
    model = nn.Linear(4, 1)
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    for i in micro_batches(model, 3):
        model.cache = X[i]
        model(X[i]).sum().backward()
    assert model.cache.equal(X[2])


def test_bad_arguments():
    model = nn.Linear(1, 1)
    with pytest.raises(TypeError, match=r"nn.Module first, got generator"):
        micro_batches(model.parameters(), 2)
    with pytest.raises(TypeError, match="count must be an integer"):
        micro_batches(model, 8 / 2)
    with pytest.raises(ValueError, match="count must be from 1"):
        micro_batches(model, 0)
    with pytest.raises(ValueError, match="no parameter that requires a gradient"):
        micro_batches(model.requires_grad_(False), 2)


def test_the_scope_may_be_opened_for_each_micro_batch():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout())

    def gradient(body):
        model.zero_grad()
        torch.manual_seed(0)
        for i in micro_batches(model, 3):
            body(i)
        return model[0].weight.grad

    def body(i):
        model(X[i]).sum().backward()

    assert gradient(reproducible()(body)).equal(reproducible()(gradient)(body))
