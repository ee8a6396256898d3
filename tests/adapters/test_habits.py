"""What a script may do to a torch optimizer's groups and state, it may do to ours."""

import copy
import io
from collections import UserList

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hydra.utils import instantiate
from omegaconf import OmegaConf
from torch import nn
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import samebits as sb
import samebits.torch as sbt

from support import MASTER, SEVEN_BYTES, STOCHASTIC, assert_same_bits, in_turns, label, some

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


def network(dtype=BF16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 5), nn.Linear(5, 3)).to(dtype)


def parameters(opt):
    return [p for group in opt.param_groups for p in group["params"]]


def set_gradients(opt, step):
    """They depend only on the step's number and the shapes, and every dtype holds them."""
    for p in parameters(opt):
        generator = torch.Generator().manual_seed(step)
        p.grad = (torch.randint(-64, 64, p.shape, generator=generator) / 16).to(p.dtype)


def feed(opt, steps):
    for step in steps:
        set_gradients(opt, step)
        opt.step()
    return opt


def everything(opt):
    states = [dict(sorted(opt.state.get(p, {}).items())) for p in parameters(opt)]
    return parameters(opt), states, opt.applied


def from_a_file(opt):
    torch.save(opt.state_dict(), buffer := io.BytesIO())
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def assert_follows_torch(script, name="AdamW", **options):
    """`script(optimizer)` leads to torch's weights."""
    kinds = getattr(sbt, name), getattr(torch.optim, name)
    both = [kind(network(F64).named_parameters(), lr=0.01, **options) for kind in kinds]
    for opt in both:
        script(opt)
    assert both[0].applied > 0
    torch.testing.assert_close(*map(parameters, both), rtol=1e-11, atol=1e-13)
    return both


CONFIG = """
_target_: samebits.torch.AdamW
rate: 0.25
lr: {_target_: samebits.schedules.linear, _args_: ["${rate}", 9, 0.0]}
betas: [0.5, "${rate}"]
loss_scale: {_target_: samebits.LossScale, growth_interval: 2}
overrides:
  "*.bias": {betas: [0.25, 0.5], moments: int8}
  1.weight: {lr: {_target_: samebits.schedules.linear, _args_: [0.5, 9, 0.0]}}
"""


@pytest.mark.parametrize("convert", ["none", "all"])
@pytest.mark.parametrize("partial", [False, True])
def test_hydra_builds_what_python_would(convert, partial):
    config = OmegaConf.create(CONFIG)
    OmegaConf.resolve(config)
    del config["rate"]

    def groups(model):
        first, second = (list(model[i].named_parameters(str(i))) for i in range(2))
        return [{"params": first}, {"params": second, "betas": [0.75, 0.5], "tags": ["head"]}]

    if partial:
        ours = instantiate(config, _convert_=convert, _partial_=True)(groups(model := network()))
    else:
        ours = instantiate(config, params=groups(model := network()), _convert_=convert)
    overrides = {"*.bias": {"betas": (0.25, 0.5), "moments": "int8"}}
    overrides["1.weight"] = {"lr": sb.schedules.linear(0.5, 9, 0.0)}
    options = {"loss_scale": sb.LossScale(growth_interval=2), "overrides": overrides}
    plain = sbt.AdamW(groups(network()), sb.schedules.linear(0.25, 9, 0.0), (0.5, 0.25), **options)
    ours.load_state_dict(from_a_file(feed(ours, range(2))))
    assert_same_bits(everything(feed(ours, range(2, 4))), everything(feed(plain, range(4))))
    assert_same_bits(list(model.parameters()), parameters(plain))


@pytest.mark.parametrize("listed", [OmegaConf.create, UserList, np.array])
def test_what_is_written_into_a_group_later_is_saved_as_plain_data(listed):
    ours, plain = sbt.AdamW(network().named_parameters()), sbt.AdamW(network().named_parameters())
    overrides = {"*.bias": {"betas": [0.25, 0.5]}}
    plain.param_groups[0].update(betas=(0.5, 0.75), lr=0.5, overrides=overrides)
    ours.param_groups[0].update(
        betas=listed([0.5, 0.75]), lr=np.float64(0.5), overrides=OmegaConf.create(overrides)
    )
    assert_same_bits(everything(feed(ours, range(2))), everything(feed(plain, range(2))))
    (saved,) = from_a_file(ours)["param_groups"]
    assert (saved["betas"], saved["lr"], saved["overrides"]) == ([0.5, 0.75], 0.5, overrides)


def test_a_configuration_may_be_unpacked():
    config = OmegaConf.create({"loss_scale": {"initial": 4.0}, "eps": [None, 0.5]})
    group = {"params": network().parameters(), "tags": config.eps}
    ours = sbt.Adafactor([group], **config)
    (saved,) = from_a_file(ours)["param_groups"]
    assert (ours.loss_scale, saved["eps"], saved["tags"]) == (4, [None, 0.5], [None, 0.5])
    assert ours.param_groups[0] is group


@pytest.mark.parametrize("kind", some([sbt.AdamW, sbt.Adafactor], [sbt.AdamW]))
def test_a_float32_run_goes_on_in_bfloat16_and_back(kind):
    whole = feed(kind(network(F32).named_parameters(), lr=0.01), range(2))
    model = network()
    half = kind(model.named_parameters())
    half.load_state_dict(from_a_file(whole))
    half.load_master_params(parameters(whole))
    feed(half, range(2, 4))

    wide = kind(copy.deepcopy(model).float().named_parameters())
    wide.load_state_dict(from_a_file(half))
    assert_same_bits(parameters(wide), [p.float() for p in model.parameters()])
    assert_same_bits(everything(feed(wide, range(4, 6))), everything(feed(whole, range(2, 6))))


@pytest.mark.parametrize(
    "case", in_turns(["master", "kahan", "master24", "stochastic"], [BF16, F16]), ids=str
)
def test_a_remainder_outlasts_a_spell_in_float32_and_then_joins_its_weight(case):
    weights, dtype = case
    half = feed(sbt.AdamW((model := network(dtype)).parameters(), weights=weights), range(2))
    masters, saved = half.master_params(), from_a_file(half)

    other = sbt.AdamW((copied := copy.deepcopy(model).float()).parameters(), weights=weights)
    other.load_state_dict(saved)
    assert_same_bits(other.master_params(), masters)
    copied.to(dtype)
    assert_same_bits(everything(other), everything(half))

    copied.float()
    other.param_groups[0]["lr"] = 0.0
    assert_same_bits(parameters(feed(other, [2])), masters)
    assert other.state[copied[0].bias].keys() == {"step", "identity", "exp_avg", "exp_avg_sq"}


@pytest.mark.parametrize("dtype", [F32, F16])
def test_a_remainder_does_not_move_a_weight_that_it_was_not_made_for(dtype):
    saved = feed(sbt.AdamW(network().parameters()), range(2)).state_dict()
    ours = sbt.AdamW(network(dtype).parameters())
    ours.load_state_dict(saved)
    ours.param_groups[0]["lr"] = 0.0
    assert_same_bits(parameters(feed(ours, [2])), list(network(dtype).parameters()))


def look_ahead(opt, steps):
    """As timm's Lookahead, which keeps its slow weights in the inner optimizer's state."""
    for step in steps:
        feed(opt, [step]).state[parameters(opt)[0]].setdefault("visits", torch.tensor(0)).add_(1)
        for p in parameters(opt) if step % 2 else ():
            slow = opt.state[p].setdefault("lookahead_slow_buff", p.detach().clone())
            p.detach().copy_(slow.lerp_(p.detach(), 0.5))
    return opt


def test_anothers_keys_work_as_in_torch():
    ours, stock = assert_follows_torch(lambda opt: look_ahead(opt, range(6)))
    stock.load_state_dict(sbt.to_stock(ours))
    ours.load_state_dict(stock.state_dict())
    sbt.from_functional(ours, *sbt.to_functional(ours))
    ours.convert(weights="kahan")
    for opt in (ours, stock):
        look_ahead(opt, range(6, 8))
    torch.testing.assert_close(parameters(ours), parameters(stock), rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("options", [SEVEN_BYTES, {"accumulate": 2, "compiled": False}], ids=label)
def test_anothers_keys_are_saved_and_loaded(options):
    ours = sbt.AdamW(network().parameters(), **options)
    ours.state[parameters(ours)[0]]["visits"] = torch.tensor(0)  # Before there is any of ours.
    look_ahead(ours, range(3))
    other, wide = sbt.AdamW(copy.deepcopy(parameters(ours))), sbt.AdamW(network(F32).parameters())
    ours.state["wrapper"] = {"k": 2}
    for opt in (other, wide):
        opt.load_state_dict(ours.state_dict())
    state = wide.state[parameters(wide)[0]]
    assert (state["lookahead_slow_buff"].dtype, state["visits"].dtype) == (F32, torch.int64)
    assert other.state["wrapper"] == {"k": 2}
    assert_same_bits(*(everything(look_ahead(opt, range(3, 6))) for opt in (other, ours)))
    assert ours.state[parameters(ours)[0]]["visits"] == 6


def reset(state, p):
    state.update(exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p))
    state["step"] = torch.tensor(0.0)


def rebuild(state, p):
    state.clear()
    reset(state, p)


def edit_each(opt, edit):
    for p in parameters(opt):
        edit(opt.state[p], p)
    return opt


@pytest.mark.parametrize(
    "edit",
    [
        reset,
        rebuild,
        lambda state, p: state.clear(),
        lambda state, p: state.update(step=torch.tensor(7.0)),
        lambda state, p: state["exp_avg"].mul_(0.5),
    ],
)
def test_edits_of_the_state_work_as_in_torch(edit):
    assert_follows_torch(lambda opt: feed(edit_each(feed(opt, range(2)), edit), range(2, 4)))


@pytest.mark.parametrize("storage", [MASTER, STOCHASTIC, SEVEN_BYTES], ids=label)
def test_a_reset_in_bfloat16_is_that_of_zeroing_the_buffers(storage):
    def zero(state, p):
        for key in (key for key in state if key.startswith(("exp_avg", "step"))):
            state[key].zero_()

    both = [feed(sbt.AdamW(network().parameters(), **storage), range(2)) for _ in range(2)]
    held = both[0].state[p := parameters(both[0])[0]]
    for opt, edit in zip(both, (reset, zero), strict=True):
        feed(edit_each(opt, edit), range(2, 4))
    assert_same_bits(*map(everything, both))
    assert (held is both[0].state[p], held["step"]) == (True, 2)


def switch_momentum(opt, step=None):
    for i, momentum in enumerate([0, 0, 0.5, 0.5, 0, 0, 0.75, 0.75]):
        opt.param_groups[0]["momentum"] = momentum
        if i in (2, 5):
            opt.load_state_dict(from_a_file(opt))
        set_gradients(opt, i)
        (step or opt.step)()
    return opt


@pytest.mark.parametrize("name", ["SGD", "RMSprop"])
def test_momentum_goes_to_and_from_zero(name):
    if name == "SGD":
        assert_follows_torch(switch_momentum, name, dampening=0.25)
    else:  # torch's has no buffer unless it starts with momentum.
        assert_follows_torch(lambda opt: switch_momentum(feed(opt, [9])), name, momentum=0.5)


def test_a_resting_momentum_keeps_its_digits_beside_a_half():
    half, wide = (sbt.SGD(network().to(dtype).parameters(), 0.01) for dtype in (BF16, F32))
    assert_same_bits(switch_momentum(half).master_params(), parameters(switch_momentum(wide)))


def test_a_group_may_switch_a_moment_on_and_change_its_storages():
    edited, plain = (feed(sbt.AdamW(network().parameters()), [0]) for _ in range(2))
    edited.param_groups[0].update(SEVEN_BYTES)
    plain.convert(**SEVEN_BYTES)
    assert_same_bits(everything(feed(edited, [1])), everything(feed(plain, [1])))
    edited.param_groups[0]["amsgrad"] = True
    assert not edited.moments(p := parameters(edited)[0])["max_exp_avg_sq"].any()
    assert feed(edited, [2]).state[p]["step"] == 3


def test_a_compiled_step_follows_the_same_edits():
    def run(wrap):
        model = network()
        adam, sgd = sbt.AdamW(model[0].named_parameters()), sbt.SGD([model[1].bias])
        step = wrap(lambda: (adam.step(), sgd.step()))
        adam.state[model[0].bias]["note"] = "kept"
        adam.param_groups[0]["betas"] = OmegaConf.create([0.5, 0.75])
        for i, momentum in enumerate([0.0, 0.5, 0.5, 0.0]):
            sgd.param_groups[0]["momentum"] = momentum
            if i == 2:
                edit_each(adam, reset).param_groups[0]["params"].append(model[1].weight)
            for opt in (adam, sgd):
                set_gradients(opt, i)
            step()
        assert adam.state[model[0].bias].pop("note") == "kept"
        return everything(adam), everything(sgd)

    compiled = run(lambda f: torch.compile(f, fullgraph=True, backend="eager"))
    assert_same_bits(compiled, run(lambda f: f))


def put(key, value):
    return lambda opt, p: opt.state[p].update({key: value(opt.state[p])})


def afresh(opt, p):
    opt.state[p] = {}


@pytest.mark.parametrize(
    ("edit", "message", "remedy"),
    [
        (put("step", lambda _: 1.5), "not a count. Make it an integer", put("step", lambda _: 1)),
        (put("step", lambda _: -1), "not a count", put("step", lambda _: torch.tensor(1.0))),
        (
            lambda opt, p: opt.state[p].pop("exp_avg"),
            "no moment 'exp_avg'.*assign zeros",
            put("exp_avg", lambda state: torch.zeros_like(state["exp_avg_sq"])),
        ),
        (put("exp_avg", lambda _: None), r"no moment.*state\[p\] = \{\}", afresh),
        (put("exp_avg", lambda x: x["exp_avg"][1:]), r"resize_rows.*state\[p\] = \{\}", afresh),
        (put("exp_avg", lambda x: x["exp_avg"].int()), r"is int32.*state\[p\] = \{\}", afresh),
        (
            put("remainder", lambda x: x["remainder"].bfloat16()),
            "must not be cast. Delete it",
            lambda opt, p: opt.state[p].pop("remainder"),
        ),
    ],
)
def test_an_edit_without_meaning_is_refused_and_its_remedy_works(edit, message, remedy):
    opt = edit_each(feed(sbt.AdamW(network().parameters()), range(2)), reset)
    edit(opt, p := parameters(opt)[-1])
    first = sb.digest([parameters(opt), opt.state[parameters(opt)[0]]])
    for use in (opt.step, lambda: opt.load_state_dict(opt.state_dict())):
        with pytest.raises(ValueError, match=f"of '3'.*{message}"):
            use()
    assert sb.digest([parameters(opt), opt.state[parameters(opt)[0]]]) == first
    remedy(opt, p)
    assert feed(opt, [2]).applied == 3


def test_a_window_must_close_before_accumulation_ends():
    opt = feed(sbt.AdamW(network().parameters(), accumulate=2), [0])
    opt.param_groups[0]["accumulate"] = 1
    with pytest.raises(ValueError, match="Set it back until the window has closed"):
        opt.step()
    opt.param_groups[0]["accumulate"] = 2
    opt.step()
    opt.param_groups[0]["accumulate"] = 1
    assert feed(opt, [1]).applied == 2


@pytest.mark.parametrize("kind", [sbt.AdamW, torch.optim.AdamW])
def test_another_rules_state_is_not_taken_for_momentum_that_was_off(kind):
    saved = feed(kind(network().parameters()), [0]).state_dict()
    with pytest.raises(ValueError, match="another rule"):
        sbt.SGD(network().parameters(), momentum=0.5).load_state_dict(saved)


@pytest.mark.parametrize("storage", [MASTER, STOCHASTIC, SEVEN_BYTES], ids=label)
def test_moments_are_read_from_any_storage(storage):
    ours, stock = (
        sbt.AdamW(network().parameters(), **storage),
        torch.optim.AdamW(network(F32).parameters()),
    )
    p, q = parameters(ours)[0], parameters(stock)[0]
    assert_same_bits(ours.moments(p), dict.fromkeys(["exp_avg", "exp_avg_sq"], q * 0 + 0))
    assert not ours.state
    before, expected = sb.digest(everything(feed(ours, [0]))), feed(stock, [0]).state[q]
    del expected["step"]
    torch.testing.assert_close(ours.moments(p), expected, rtol=0.25, atol=0)
    ours.moments(p)["exp_avg"].zero_()
    assert sb.digest(everything(ours)) == before


KEEPS = [[4, 0, 0], slice(2, None), torch.tensor([True, False, True, True, False])]


@pytest.mark.parametrize(
    "case", in_turns([MASTER, STOCHASTIC, SEVEN_BYTES, {"accumulate": 2}], range(3)), ids=str
)
def test_rows_keep_their_remainders_and_moments(case):
    options, keep = case[0], KEEPS[case[1]]
    opt = sbt.AdamW((model := network()).named_parameters(), **options)
    old, added = model[0].weight, torch.ones(2, 32, dtype=BF16)
    feed(opt, range(3)).state[old]["note"] = 5
    master, moments, before = opt.master_params()[0], opt.moments(old), dict(opt.state[old])
    new = opt.resize_rows(old, keep=keep, append=added)
    assert (parameters(opt)[0] is new, old in opt.state, len(old)) == (True, False, 5)
    assert_same_bits(opt.master_params()[0], torch.cat([master[keep], added.float()]))
    expected = {key: torch.cat([x[keep], torch.zeros(2, 32)]) for key, x in moments.items()}
    assert_same_bits(opt.moments(new), expected)
    assert opt.state[new].keys() == before.keys()
    if "grad_sum" in before:
        assert_same_bits(opt.state[new]["grad_sum"][:3], before["grad_sum"][keep])
    assert feed(opt, [3]).state[new]["step"] == before["step"] + 1
    assert opt.param_groups[0]["param_names"][0] == "0.weight"


@pytest.mark.parametrize("shape", [(1, 3), (3, 3), (3,), (3, 2, 2)])
def test_only_adafactors_moments_with_rows_are_resized(shape):
    opt = feed(sbt.Adafactor([p := nn.Parameter(torch.ones(shape))]), [0])
    moments, new = opt.moments(p), opt.resize_rows(p, keep=[-1, 0, 0])
    whole = {"col_var"} if len(shape) == 2 else set()
    expected = {key: x if key in whole else x[[-1, 0, 0]] for key, x in moments.items()}
    assert_same_bits(opt.moments(new), expected)


def test_rows_may_be_pruned_by_hand_in_float32():
    def script(opt):
        group = feed(opt, range(2)).param_groups[0]
        state = opt.state.pop(old := group["params"][0])
        state.update({key: state[key][1:] for key in ("exp_avg", "exp_avg_sq")})
        group["params"][0] = new = nn.Parameter(old.detach()[1:].clone())
        opt.state[new] = state
        feed(opt, range(2, 4))

    assert_follows_torch(script)


def test_bad_rows_change_nothing():
    opt = feed(sbt.AdamW([p := nn.Parameter(torch.ones(3, 2)), nn.Parameter(torch.ones(()))]), [0])
    before = sb.digest(everything(opt))
    for param, given, message in [
        (p, {"keep": [3]}, "has 3 rows, which keep does not index"),
        (p, {"keep": 1}, "has 3 rows, which keep does not index"),
        (p, {"keep": torch.ones(2, dtype=torch.bool)}, "has 3 rows, which keep does not index"),
        (p, {"append": torch.ones(2)}, "differ only in their number of rows"),
        (p, {"append": torch.ones(1, 2).half()}, "differ only in their number of rows"),
        (parameters(opt)[1], {}, "is a scalar"),
        (p.detach(), {}, "in one of this optimizer's param_groups"),
    ]:
        with pytest.raises(ValueError, match=message):
            opt.resize_rows(param, **given)
    assert (sb.digest(everything(opt)), parameters(opt)[0] is p) == (before, True)


def test_the_list_of_parameters_may_be_edited():
    def script(opt):
        params = feed(opt, [0]).param_groups[0]["params"]
        params.append(nn.Parameter(torch.ones(2, dtype=F64)))
        del feed(opt, [1]).state[params.pop(0)]
        opt.param_groups.append(opt.param_groups[0] | {"params": [params.pop(0)], "lr": 0.5})
        params.reverse()
        feed(opt, [2]).load_state_dict(from_a_file(opt))
        feed(opt, [3])

    ours, _ = assert_follows_torch(script)
    names = [group["param_names"] for group in ours.param_groups]
    assert names == [["4", "1.bias", "1.weight"], ["0.bias"]]


@pytest.mark.parametrize("release", [False, True])
@pytest.mark.parametrize("by_model", [False, True])
def test_an_appended_parameter_can_have_its_name(by_model, release):
    options = {"overrides": {"*.bias": {"lr": 0.5}}, "release_gradients": release, **STOCHASTIC}

    def fit(opt, model):
        for _ in range(2):
            model(torch.ones(32, dtype=BF16)).sum().backward()
            released = model[1].bias.grad is None
            opt.step()
            opt.zero_grad()
        assert released == release
        return everything(opt)

    *first, (name, last) = (model := network()).named_parameters()
    if by_model:
        opt = sbt.AdamW([p for _, p in first], names=model, **options)
    else:
        (opt := sbt.AdamW(first, **options)).param_groups[0]["param_names"].append(name)
    opt.param_groups[0]["params"].append(last)
    whole = sbt.AdamW((other := network()).named_parameters(), **options)
    assert_same_bits(fit(opt, model), fit(whole, other))


def test_a_parameter_that_comes_back_has_its_name():
    model = nn.ParameterDict({"a": torch.zeros(2), "b": torch.zeros(2)})
    opt = feed(sbt.SGD(model.named_parameters(), overrides={"b": {"lr": 0.0}}), [0])
    for names in ("a", "ab", "b", "a", "ba"):
        opt.param_groups[0]["params"] = [model[name] for name in names]
        assert feed(opt, [0]).param_groups[0]["param_names"] == list(names)
    assert not model.b.any()


def test_the_run_goes_on_in_new_groups():
    options = {"lr": sb.schedules.linear(0.1, 9, 0.0), "overrides": {"*.bias": {"eps": 1.0}}}
    kept, moved = (sbt.AdamW(network().named_parameters(), accumulate=2, **options) for _ in "ab")
    params = parameters(feed(moved, range(3)))
    moved.param_groups = [{"params": params[:1]}, {"params": params[1:]}]
    assert_same_bits(everything(feed(moved, range(3, 6))), everything(feed(kept, range(6))))


def test_a_state_of_only_a_moment_that_was_resting():
    def script(opt):
        for momentum in (0.9, 0):
            opt.param_groups[0]["momentum"] = momentum
            feed(opt, [0])
        for p in parameters(opt):
            opt.state[p] = {"momentum_buffer": torch.full_like(p, 100)}
        opt.param_groups[0]["momentum"] = 0.9
        feed(opt, [1])

    assert_follows_torch(script, "SGD")


def test_a_moment_whose_rows_cannot_be_told_is_not_resized():
    class Gram(sbt.Optimizer):
        @sb.rule
        def rule(weight, grad, moments, step, lr=0.1):
            gram = moments.shaped("gram", (weight.shape[0],) * 2) + grad @ grad.T
            return -lr * gram @ grad, {"gram": gram}

    opt = feed(Gram([weight := torch.ones(3, 2)]), [0])
    with pytest.raises(ValueError, match="'gram' whose rows are not its own"):
        opt.resize_rows(weight, keep=[2, 1, 0])


def test_names_come_from_a_model():
    model = network()
    opt = sbt.AdamW([{"params": model[1].bias}, {"params": []}], names=model)
    opt.add_param_group({"params": model[0].parameters()})
    assert [x["param_names"] for x in opt.param_groups] == [["1.bias"], [], ["0.weight", "0.bias"]]
    with pytest.raises(ValueError, match="not in the model given as names"):
        opt.add_param_group({"params": [p := torch.ones(1)]})
    opt.add_param_group({"params": [("extra", p)]})
    with pytest.raises(TypeError, match="names must be the model"):
        sbt.AdamW(model.parameters(), names=["a"])


def test_muon_refuses_a_vector_when_it_is_given():
    model = network()
    with pytest.raises(ValueError, match=r"'0\.bias' has shape \(5,\).*algorithm='auto'"):
        sbt.Muon(model.named_parameters())
    opt = sbt.Muon([model[0].weight])
    with pytest.raises(ValueError, match=r"'2' has shape \(5,\).*algorithm='auto'"):
        opt.add_param_group({"params": [model[1].weight, model[0].bias]})
    opt.add_param_group({"params": [model[0].bias], "algorithm": "auto"})
    assert (len(opt.param_groups), feed(opt, [0]).applied) == (2, 1)


def test_parameters_that_are_lazy_or_integers_may_be_given():
    model, frozen = nn.LazyLinear(2), torch.ones(2, dtype=torch.uint8)
    opt = sbt.Adafactor([*model.parameters(), frozen])
    model(torch.ones(3)).sum().backward()
    opt.step()
    assert opt.moments(model.weight)["col_var"].shape == (1, 3)


def test_the_state_of_a_dtensor_may_be_edited():
    def run(spread, gather):
        p = nn.Parameter(spread(torch.ones(4, 32, dtype=BF16)))
        opt = sbt.AdamW([p], max_grad_norm=1.0, accumulate=2, moments="int8")
        frozen = spread(torch.ones(4, dtype=torch.uint8))  # As a quantized base model has.
        sbt.AdamW([p, frozen]).step()
        for step in range(8):
            if step == 4:
                reset(opt.state[p], p)
                opt.state[p]["slow"] = p.detach().clone()
            p.grad = torch.full_like(p, step)
            opt.step()
        assert opt.state[p]["step"] == 2
        return [gather(x) for x in (*opt.master_params(), *opt.moments(p).values())]

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        sharded = run(lambda x: DTensor.from_local(x, mesh, [Shard(0)]), DTensor.to_local)
    finally:
        dist.destroy_process_group()
    assert_same_bits(sharded, run(lambda x: x, lambda x: x))
