"""samebits.torch keeps torch.optim's protocol, and gives the bits of the functional form."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import samebits as sb
import samebits.torch as sbt

from support import assert_same_bits

SMALL = {"weights": "stochastic", "moments": "bfloat16", "seed": 7}


def network(dtype=torch.bfloat16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 3)).to(dtype)


def parameters(opt):
    return [p for group in opt.param_groups for p in group["params"]]


def feed(opt, steps):
    """Steps on gradients that depend only on the step's number."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for p in parameters(opt):
            p.grad = torch.randn(p.shape, generator=generator).bfloat16().to(p.dtype)
        opt.step()


def everything(opt):
    states = [opt.state.get(p) for p in parameters(opt)]
    return parameters(opt), states, opt.param_groups[0]["run_state"]


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_arguments_and_defaults_are_torchs(name):
    ours, theirs = getattr(sbt, name), getattr(torch.optim, name)
    defaults = theirs(network().parameters()).defaults
    assert ours(network().parameters()).defaults.items() >= defaults.items()
    assert ours(
        network().parameters(),
        **{k: defaults[k] for k in list(inspect.signature(theirs).parameters)[1:]},
    )
    positional = [
        [
            p.name
            for p in inspect.signature(kind).parameters.values()
            if p.kind is p.POSITIONAL_OR_KEYWORD
        ]
        for kind in (ours, theirs)
    ]
    assert positional[0] == positional[1]


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    "switch",
    [{}, {"foreach": True}, {"fused": True}, {"capturable": True}, {"compiled": False}],
    ids=str,
)
def test_bits_are_those_of_the_functional_form(named, switch):
    model = network()
    opt = sbt.AdamW(model.named_parameters() if named else model.parameters(), **SMALL, **switch)

    def tree(get):
        found = {name: get(p).detach().clone() for name, p in model.named_parameters()}
        return found if named else list(found.values())

    functional, params = sb.adamw(**SMALL), tree(lambda p: p)
    state = functional.init(params)
    for step in range(10):
        feed(opt, [step])
        params, state = functional.step(params, tree(lambda p: p.grad), state)
    assert_same_bits(tree(lambda p: p), params)
    assert_same_bits(
        tree(lambda p: opt.state[p]["exp_avg_bfloat16"]), state.buffers["exp_avg_bfloat16"]
    )


@pytest.mark.parametrize(
    "schedule",
    [
        lambda opt: torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=30),
        lambda opt: torch.optim.lr_scheduler.LambdaLR(opt, lambda step: step / 10),
    ],
)
def test_groups_closures_and_schedulers_work_as_in_torch(schedule):
    results = []
    for kind in (sbt.AdamW, torch.optim.AdamW):
        model, x = network(torch.float64), torch.randn(5, 6, dtype=torch.float64)
        opt = kind([{"params": model[0].parameters(), "weight_decay": 0.3}, {"params": []}])
        opt.add_param_group({"params": [model[2].weight], "amsgrad": True, "lr": 0.02})
        scheduler = schedule(opt)

        def closure(model=model, x=x):
            model.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            return loss

        for _ in range(20):
            with torch.no_grad():
                loss = opt.step(closure)
            scheduler.step()
        results.append([loss, *model.parameters()])
    torch.testing.assert_close(*results, rtol=1e-11, atol=1e-13)


def test_a_tensor_rate_is_read_at_every_step():
    rate = torch.tensor(0.5)
    ours, plain = (
        sbt.Adam(network().parameters(), lr=rate),
        sbt.Adam(network().parameters(), lr=0.25),
    )
    rate.fill_(0.25)
    for opt in (ours, plain):
        feed(opt, range(2))
    assert_same_bits(everything(ours), everything(plain))


def test_hooks_run_once():
    opt, calls = sbt.AdamW(network().parameters()), []
    opt.register_step_pre_hook(lambda *_: calls.append("before"))
    opt.register_step_post_hook(lambda *_: calls.append("after"))
    opt.register_load_state_dict_pre_hook(lambda _, saved: calls.append(type(saved["state"][0])))
    opt.register_load_state_dict_post_hook(lambda o: calls.append(type(o.state[parameters(o)[0]])))
    feed(opt, [0])
    opt.load_state_dict(opt.state_dict())
    assert calls == ["before", "after", dict, dict]


def test_float32_gradients_on_half_weights():
    half, wide = nn.Parameter(torch.ones(5, dtype=torch.bfloat16)), nn.Parameter(torch.ones(5))
    half.grad_dtype = torch.float32
    half.grad = wide.grad = torch.linspace(1, 257, 5)
    optimizers = sbt.AdamW([half]), sbt.AdamW([wide])
    for opt in optimizers:
        opt.step()
    assert_same_bits(optimizers[0].master_params(), [wide])
    assert_same_bits(optimizers[0].state[half]["exp_avg"], optimizers[1].state[wide]["exp_avg"])


@pytest.mark.parametrize("options", [{}, SMALL], ids=["master", "stochastic"])
@pytest.mark.parametrize(
    "layout",
    [
        lambda x: x.to(memory_format=torch.channels_last),
        lambda x: x.repeat_interleave(2, 3)[..., ::2],
    ],
)
def test_any_strides(layout, options):
    weight = torch.randn(4, 5, 3, 3).bfloat16()
    strided, plain = (sbt.AdamW([nn.Parameter(w)], **options) for w in (layout(weight), weight))
    for opt in (strided, plain):
        feed(opt, range(3))
        (p,) = parameters(opt)
        p.grad = torch.ones((), dtype=p.dtype).expand(p.shape)
        opt.step()
        p.grad = torch.empty_like(p).copy_(torch.arange(180).view(p.shape))
        opt.step()
    assert not parameters(strided)[0].is_contiguous()
    assert_same_bits(everything(strided), everything(plain))


@pytest.mark.parametrize("compiled", [False, True])
def test_lazy_conjugates_and_negations_are_honoured(compiled):
    z, opt = torch.tensor([1 + 2j]), sb.adam(compiled=compiled)
    for lazy in (z.conj(), z.conj().imag):
        plain, w = lazy.resolve_conj().resolve_neg(), torch.ones_like(lazy)
        assert_same_bits(opt.step(w, lazy, opt.init(w)), opt.step(w, plain, opt.init(w)))


def through_state_dict(opt):
    torch.save(opt.state_dict(), buffer := io.BytesIO())
    buffer.seek(0)
    fresh = sbt.AdamW(copy.deepcopy(parameters(opt)))
    fresh.load_state_dict(torch.load(buffer, weights_only=True))
    return fresh


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [{"amsgrad": True}, SMALL], ids=["master", "stochastic"])
@pytest.mark.parametrize(
    "revive", [through_state_dict, copy.deepcopy, lambda opt: pickle.loads(pickle.dumps(opt))]
)
def test_a_run_resumes_with_every_bit(revive, options, dtype):
    opt = sbt.AdamW(network(dtype).parameters(), lr=0.01, **options)
    feed(opt, range(5))
    revived = revive(opt)
    assert_same_bits(everything(revived), everything(opt))
    for each in (opt, revived):
        feed(each, range(5, 10))
    assert_same_bits(everything(revived), everything(opt))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, SMALL], ids=["master", "stochastic"])
def test_a_stock_state_dict_loads(dtype, options):
    stock = torch.optim.AdamW(network(dtype).parameters(), lr=0.01, amsgrad=True)
    feed(stock, range(5))
    ours = sbt.AdamW(copy.deepcopy(parameters(stock)), **options)
    ours.load_state_dict(stock.state_dict())
    assert (ours.param_groups[0]["lr"], ours.applied) == (0.01, 5)
    if dtype is torch.bfloat16:
        for p, q in zip(parameters(ours), parameters(stock), strict=True):
            loaded = ours.state[p]["max_exp_avg_sq_bfloat16" if options else "max_exp_avg_sq"]
            assert_same_bits(loaded.float(), stock.state[q]["max_exp_avg_sq"].float())
    for each in (stock, ours):
        feed(each, range(5, 10))
    tolerance = 1e-13 if dtype is torch.float64 and not options else 0.012
    torch.testing.assert_close(parameters(ours), parameters(stock), rtol=0, atol=tolerance)


@pytest.mark.parametrize("kind", [sbt.AdamW, torch.optim.AdamW, torch.optim.RMSprop])
def test_the_state_of_another_model_is_refused(kind):
    other = kind(nn.Sequential(nn.Linear(6, 9), nn.Linear(9, 4)).bfloat16().parameters())
    opt = sbt.AdamW(network().parameters(), lr=0.5)
    for each in (other, opt):
        feed(each, [0])
    before = sb.digest(everything(opt))
    with pytest.raises(ValueError, match=r"another (model|rule)"):
        opt.load_state_dict(other.state_dict())
    assert (sb.digest(everything(opt)), opt.param_groups[0]["lr"]) == (before, 0.5)


def test_a_newer_format_is_refused():
    opt = sbt.AdamW(network().parameters())
    saved = opt.state_dict()
    saved["param_groups"][0]["samebits_format"] = 99
    with pytest.raises(ValueError, match=r"format 99.*Upgrade samebits"):
        opt.load_state_dict(saved)


def test_weights_loaded_later_are_not_overwritten():
    model = network()
    opt = sbt.Adam(model.parameters(), lr=1e-4)
    feed(opt, range(3))
    model.load_state_dict({name: torch.full_like(p, 5) for name, p in model.named_parameters()})
    feed(opt, [3])
    assert all((p - 5).abs().max() <= 2**-5 for p in model.parameters())


def test_master_params_round_trip():
    wide, model = network(torch.float32), network()
    opt = sbt.AdamW(model.named_parameters())
    opt.load_master_params(wide.state_dict())
    assert_same_bits(opt.master_params(), list(wide.parameters()))
    with pytest.raises(ValueError, match="Got 1 master weights for 4"):
        opt.load_master_params([wide[0].weight])


def test_parameters_may_be_swapped_before_the_first_step():
    opt, real = sbt.AdamW([nn.Parameter(torch.zeros(1))]), nn.Parameter(torch.zeros(3))
    opt.load_state_dict(opt.state_dict())
    opt.param_groups[0]["params"] = [real]
    feed(opt, [0])
    assert real.abs().tolist() == pytest.approx([1e-3] * 3)


def test_new_memory_is_followed():
    moved, plain = (sbt.AdamW(network().parameters()) for _ in range(2))
    for step in range(3):
        for opt in (moved, plain):
            feed(opt, [step])
        for p in parameters(moved):
            p.data = p.data.clone()
            moved.state[p]["exp_avg"].data = moved.state[p]["exp_avg"].clone()
    assert_same_bits(everything(moved), everything(plain))


def test_saving_a_fresh_optimizer_takes_no_step():
    model = network()
    saved, plain = (
        sbt.AdamW(model.parameters(), **SMALL),
        sbt.AdamW(network().parameters(), **SMALL),
    )
    assert get_optimizer_state_dict(model, saved)["state"]["0.weight"]["step"] == 0
    for opt in (saved, plain):
        feed(opt, range(3))
    assert_same_bits(everything(saved), everything(plain))


def test_the_default_dtype_does_not_reach_the_state():
    torch.set_default_dtype(torch.bfloat16)
    try:
        opt = sbt.Adam([nn.Parameter(torch.ones(1))])
        feed(opt, range(1000))
    finally:
        torch.set_default_dtype(torch.float32)
    assert opt.state[parameters(opt)[0]]["step"] == opt.applied == 1000


def test_autograd_notices_a_step():
    p = nn.Parameter(torch.ones(3))
    loss = (p * p).sum()
    feed(sbt.Adam([p]), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_bad_input_changes_nothing():
    with pytest.raises(ValueError, match="differentiable=True is not supported"):
        sbt.AdamW(network().parameters(), differentiable=True)
    with pytest.raises(ValueError, match="seed is 1 in parameter group 1 but 0 in group 0"):
        sbt.AdamW([{"params": network().parameters()}, {"params": [], "seed": 1}])

    p, table = nn.Parameter(torch.zeros(3)), nn.Embedding(4, 2, sparse=True)
    table(torch.tensor([1])).sum().backward()
    p.grad = torch.ones(3)
    opt = sbt.AdamW([p, table.weight])
    with pytest.raises(TypeError, match="gradient of '1' is a sparse"):
        opt.step()
    opt.param_groups[0]["lr"], table.weight.grad = float("nan"), None
    with pytest.raises(ValueError, match="lr must be in"):
        opt.step()
    with pytest.warns(UserWarning, match="duplicate parameters"):
        twice = sbt.AdamW([p, p])
    with pytest.raises(ValueError, match="List a tied weight once"):
        twice.step()
    assert not p.any()
    assert not opt.state
