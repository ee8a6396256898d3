"""Bad input is named, and refused before anything is written."""

import numpy as np
import pytest
import torch

import samebits as sb

from support import BF16, HOSTS, LIBRARIES, Backend

NAN = float("nan")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"lr": -1e-3}, ValueError, r"lr must be in \[0, inf\), got -0.001"),
        ({"lr": NAN}, ValueError, "lr must be in .*got nan"),
        ({"lr": 1e39}, ValueError, "lr must be in .* as a float32"),
        ({"lr": "1e-3"}, TypeError, r"lr must be a number, got '1e-3'. Convert it with float\(\)"),
        ({"lr": True}, TypeError, "lr must be a number"),
        ({"lr": np.ones(2)}, TypeError, "lr must be one real number"),
        ({"betas": (0.9, 1)}, ValueError, r"betas\[1\] must be in \[0, 1\), got 1.0"),
        ({"betas": (0.9, 1 - 1e-9)}, ValueError, "rounds to 1.0"),
        ({"betas": (0.9, np.array(0.999, BF16))}, ValueError, "already been rounded to bfloat16"),
        ({"betas": 0.9}, TypeError, "betas must be 2 numbers"),
        ({"eps": -1}, ValueError, "eps must be in"),
        ({"weight_decay": -1}, ValueError, "weight_decay must be in"),
        ({"amsgrad": "no"}, TypeError, "amsgrad must be True or False"),
        ({"weights": "mastr"}, ValueError, "weights must be one of 'master'"),
        ({"moments": "float16"}, ValueError, "moments must be one of 'float32'"),
        ({"seed": -1}, ValueError, "seed must be from 0"),
        ({"seed": 1.5}, TypeError, "seed must be an integer"),
        ({"wieghts": "master"}, TypeError, "Did you mean 'weights'"),
        ({"numerics": {}}, TypeError, "numerics must be a samebits.Numerics"),
        ({"overrides": {"*": 0.1}}, TypeError, "overrides must look like"),
        ({"overrides": {"*": {"seed": 1}}}, ValueError, "cannot set 'seed'"),
        ({"overrides": {"*": {"lr": -1}}}, ValueError, "lr must be in"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        sb.adamw(**arguments)


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ({"w": np.zeros(2, np.int32)}, TypeError, "'w' has dtype int32, which cannot be trained"),
        ({"w": np.zeros(2, ">f4")}, TypeError, "'w' has dtype >f4"),
        ({"w": 1.0}, TypeError, "'w' is a float, not an array"),
        ({"w": np.ma.zeros(2)}, TypeError, "masked array"),
        ({"w": torch.zeros(2, device="meta")}, TypeError, "meta device"),
        ({"a.b": np.zeros(1), "a": {"b": np.zeros(1)}}, ValueError, "2 leaves are named 'a.b'"),
    ],
)
def test_bad_parameters(params, error, message):
    with pytest.raises(error, match=message):
        sb.adamw().init(params)


def test_an_override_must_match_something():
    with pytest.raises(ValueError, match=r"matches no parameter.*'w'"):
        sb.adamw(overrides={"*.bias": {"lr": 0}}).init({"w": np.zeros(1)})


def ones(shape=4, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize("backend", HOSTS, ids=str)
@pytest.mark.parametrize(
    ("grads", "other_model", "error", "message"),
    [
        (
            {"a": ones()},
            None,
            ValueError,
            "grads does not have the structure of params: it lacks 'b'",
        ),
        ([ones(), ones()], None, ValueError, "grads does not have the structure"),
        ({"a": ones(), "b": ones(5)}, None, ValueError, r"gradient of 'b' has shape \(5,\)"),
        ({"a": ones(), "b": ones((2, 2))}, None, ValueError, "gradient of 'b' has shape"),
        ({"a": ones(), "b": ones(4, np.int32)}, None, TypeError, "gradient of 'b' has dtype int32"),
        ({"a": ones(), "b": ones(4, np.float64)}, None, TypeError, "has dtype float64"),
        ({"a": ones(), "b": ones(4, np.complex64)}, None, TypeError, "has dtype complex64"),
        (None, {"a": ones(), "b": ones(3)}, ValueError, "'exp_avg' of 'b' is .* another model"),
        (None, {"a": ones(), "c": ones()}, ValueError, "The state does not have the structure"),
        (None, {"a": ones(), "b": ones(4, BF16)}, ValueError, "The state of 'b' holds .*remainder"),
        (None, {"a": ones(), "b": ones(4, np.float64)}, ValueError, "is float64"),
    ],
)
def test_bad_calls_write_nothing(backend, grads, other_model, error, message):
    opt, good = sb.adamw(compiled=backend.compiled), {"a": ones(), "b": ones()}
    params = backend.put(good)
    opt.step(params, backend.put(good), opt.init(params), donate=True)  # Fills every cache.
    state = opt.init(backend.put(other_model or good))
    before = sb.digest((params, state))
    with pytest.raises(error, match=message):
        opt.step(params, backend.put(grads or good), state, donate=True)
    assert sb.digest((params, state)) == before


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("grad", "error", "message"),
    [
        (torch.ones(4).to_sparse(), TypeError, "gradient of '0' is a sparse"),
        (torch.ones(4, device="meta"), TypeError, "meta device"),
        (ones(), TypeError, "an array of NumPy, but .* one of torch"),
        (1.0, TypeError, "is a float, not an array"),
    ],
)
def test_foreign_gradients(compiled, grad, error, message):
    opt, w = sb.adam(compiled=compiled), torch.ones(4)
    with pytest.raises(error, match=message):
        opt.step(w, grad, opt.init(w), donate=True)
    assert w.tolist() == [1] * 4


def test_mismatched_devices():
    import array_api_strict as xp

    w, opt = xp.ones(2), sb.adam()
    with pytest.raises(ValueError, match=r"gradient of '0' is on .*device1.*Move them to one"):
        opt.step(w, xp.ones(2, device=xp.Device("device1")), opt.init(w))


def test_a_state_must_be_a_state():
    with pytest.raises(TypeError, match="state must be an OptimizerState, got a dict"):
        sb.adam().step(ones(), ones(), {})


@pytest.mark.parametrize("compiled", [False, True])
def test_buffers_for_writing_must_be_writable_and_apart(compiled):
    opt, base = sb.adam(compiled=compiled), ones(8)

    def step(params, grads=None, donate=True):
        return opt.step(params, grads or [ones(), ones()], opt.init(params), donate=donate)

    step([ones(), ones()])
    frozen = ones()
    frozen.flags.writeable = False
    stretched = np.lib.stride_tricks.as_strided(base, (4,), (0,))
    for params, grads, message in [
        ([base[:4], frozen], None, "parameter '1' is read-only"),
        ([base[:4], base[:4]], None, "parameter '0' and The parameter '1' share memory"),
        ([base[:4], base[3:7]], None, "share memory"),
        ([base[:4], ones()], [ones(), base[2:6]], "gradient of '1' share memory"),
        ([ones(), stretched], None, "elements that share memory"),
    ]:
        with pytest.raises(ValueError, match=message):
            step(params, grads)
        step(params, grads, donate=False)
    assert (base == 1).all()
    step([base[::2], base[1::2]], [frozen, frozen])  # Interleaved is not overlapping.
    assert (base == np.float32(0.999)).all()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("size", [0, 8])
def test_a_tensor_whose_storage_has_shrunk(compiled, size):
    opt, w, grad = sb.adam(compiled=compiled), torch.ones(1000), torch.ones(1000)
    _, state = opt.step(w, grad, opt.init(w), donate=True)
    grad.untyped_storage().resize_(size)
    with pytest.raises(TypeError, match="gradient of '0' has had its storage freed or shrunk"):
        opt.step(w, grad, state, donate=True)
    assert state.step == 1


def test_the_end_of_a_range_need_not_be_a_float32():
    assert sb.softmax(np.float32([1, 2]), temperature=1e30).tolist() == [0.5, 0.5]
    assert sb.LossScale(0.7, minimum=0.7, maximum=0.7).initial == 0.7


def test_a_wrong_master_is_refused_on_an_accelerator_too(monkeypatch):
    monkeypatch.setattr(LIBRARIES["jax"], "is_readable", lambda array: False)
    weight, master = Backend("jax", True).put([ones(4, BF16), 2 * ones()])
    with pytest.raises(ValueError, match="is not its master weight"):
        sb.adam().init(weight, master=master)
