"""`samebits check`, and with it the digests that guard the bits from release to release."""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import re
import subprocess
import sys
from unittest import mock

import jax
import pytest
import torch
from typer.testing import CliRunner

import samebits as sb
from samebits.cli import app, backends, cases
from samebits.functions import pointwise
from samebits.optim.moments import MOMENT_STORAGES
from samebits.optim.weights import WEIGHT_STORAGES
from samebits.targets import dispatch
from samebits.targets.llvm import ir, plan
from samebits.targets.triton import devices

from support import HOST, RULES, some


def check(*arguments):
    return CliRunner().invoke(app, ["check", *arguments], env={"COLUMNS": "200"})


def only(monkeypatch, *names):
    chosen = {name: cases.cases()[name] for name in names}
    monkeypatch.setattr(cases, "cases", lambda: chosen)


@pytest.fixture
def numpy_alone(monkeypatch):
    found = list(itertools.islice(backends.installed(), 2))
    monkeypatch.setattr(backends, "installed", lambda **_: found)


ONE_OF_EACH_KIND = [
    "adamw, 7 bytes",
    "adam, float64",
    "sgd, scaled and clipped",
    "softmax",
    "rms_norm",
    "casts",
    "schedules",
    "plateau",
    "matmul, subnormal terms",
    "embedding",
]
"""JAX's eager mode compiles each operation for each shape, so without --full it runs only these."""
TESTED_ON_XLA = ["adamw", "softmax", "rms_norm"]
"""These have tests of their own as XLA's operations, so without --full they are not repeated."""


def test_every_backend_has_the_shipped_digests(full, monkeypatch):
    command = sys.modules["samebits.cli.check"]
    applies, every = command._applies, cases.cases()
    spared = {"JAX cpu eager": every.keys() - ONE_OF_EACH_KIND, "JAX cpu xla": TESTED_ON_XLA}

    def sampled(case, backend, full):
        is_spared = any(case is every[name] for name in spared.get(str(backend), ()))
        return applies(case, backend, full) and (full or not is_spared)

    monkeypatch.setattr(command, "_applies", sampled)
    result = check("--json", *["--full"] * full)
    report = json.loads(result.stdout)
    assert [row["mismatches"] for row in report["backends"] if row["mismatches"]] == []
    assert (result.exit_code, report["same"]) == (0, True)
    on_cpu = [
        (row["library"], row["target"]) for row in report["backends"] if row["device"] == "cpu"
    ]
    assert on_cpu == [
        *itertools.product(["NumPy", "torch", "JAX"], ["eager", "llvm"]),
        ("JAX", "xla"),
    ]


def test_only_xla_on_a_cpu_is_spared_the_long_cases(monkeypatch):
    found = list(backends.installed(accelerators=False))
    found.append(dataclasses.replace(found[-1], device="gpu:0"))
    monkeypatch.setattr(backends, "installed", lambda **_: found)
    monkeypatch.setattr(cases, "cases", lambda: {"a": cases.Case(lambda *_: {}, {}, is_long=True)})
    for flags, counts in ([], [1, 1, 1, 1, 0, 1, 0, 1]), (["--full"], [1] * 8):
        assert [
            x["cases"] for x in json.loads(check("--json", *flags).stdout)["backends"]
        ] == counts


def test_cpu_leaves_out_the_accelerators(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(cases, "cases", dict)
    every, cpus = (json.loads(check("--json", *x).stdout)["backends"] for x in ([], ["--cpu"]))
    assert "mps" in {row["device"] for row in every}
    assert {row["device"] for row in cpus} == {"cpu"}


def test_every_elementary_function_has_a_case():
    assert set(cases._ELEMENTARY) == {*pointwise.ELEMENTARY, *pointwise.GAMMAS}


def test_every_rule_has_a_case():
    assert cases.digests().keys() == cases.cases().keys()
    assert RULES.keys() <= {name.partition(",")[0] for name in cases.cases()}


def test_every_storage_has_a_case(monkeypatch):
    """Only half weights count, since a wide one has no storage to choose."""
    used = []

    def step(opt, params, grads, state):
        if params["w"].itemsize == 2:
            used.append(opt.arguments)
        return params, state

    monkeypatch.setattr(sb.Optimizer, "step", step)
    for case in cases.cases().values():
        if "grads" in case.inputs:
            case.function(case.inputs, True)
    assert {x["weights"] for x in used} == WEIGHT_STORAGES.keys()
    assert {x["moments"] for x in used} == MOMENT_STORAGES.keys()


def loosen(monkeypatch, flags):
    """Let LLVM take liberties with every sum and product."""
    for op in ("add", "sub", "mul"):
        monkeypatch.setitem(ir._FLOAT, op, f"f{op} {flags}")
    monkeypatch.setattr(plan, "_compile", functools.cache(plan._compile.__wrapped__))
    monkeypatch.setattr(dispatch, "_prepared", type(dispatch._prepared)())


def test_a_kernel_that_may_reassociate_is_found(numpy_alone, monkeypatch):
    only(monkeypatch, "adamw")
    loosen(monkeypatch, "reassoc contract")
    result = check()
    assert result.exit_code == 1
    assert re.search(r"NumPy cpu llvm: adamw: \S+\[\d+, \d+\] is \S+, not \S+", result.stdout)
    assert "NumPy cpu eager:" not in result.stdout


@pytest.mark.skipif(HOST.triple.startswith("x86") and not HOST.has("fma"), reason="cannot fuse")
@pytest.mark.parametrize("each_machine", ["written-out-flush"], indirect=True)
def test_a_kernel_that_fuses_is_found(each_machine, numpy_alone, monkeypatch):
    """As on a GPU, flushes stand between most products and sums, so that few results move."""
    only(monkeypatch, "exp, large", "softmax, large")
    loosen(monkeypatch, "contract")
    eager, llvm = json.loads(check("--json").stdout)["backends"]
    assert not eager["mismatches"]
    assert [x["case"] for x in llvm["mismatches"] if "index" in x] == list(cases.cases())


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)])
def test_a_gpu_has_a_row_for_triton_only_if_triton_runs_on_it(capability, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A GPU")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(devices, "Cuda", mock.Mock())
    monkeypatch.setattr(dispatch, "_target", functools.cache(dispatch._target.__wrapped__))
    assert {x.device for x in backends.installed(accelerators=False)} == {"cpu"}
    is_old = capability < (8, 0)
    with pytest.warns(RuntimeWarning, match="capability") if is_old else contextlib.nullcontext():
        targets = [x.target for x in backends.installed() if x.hardware == "A GPU"]
    assert targets == (["eager"] if is_old else ["eager", "triton"])


def test_jax_may_have_a_gpu_and_no_cpu(monkeypatch):
    def local_devices(backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return [mock.Mock(platform="gpu", id=0, device_kind="A GPU")]

    monkeypatch.setattr(jax, "local_devices", local_devices)
    found = [str(x) for x in backends.installed() if x.library == "JAX"]
    assert found == ["JAX gpu:0 eager", "JAX gpu:0 xla"]


@pytest.mark.parametrize("platform", some(["cuda", "abacus"], ["cuda"]))
def test_a_platform_that_cannot_start_is_reported(platform):
    code = (
        "import sys; sys.modules['torch'] = None; from samebits.cli import app, cases; "
        "one = {'casts': cases.cases()['casts']}; cases.cases = lambda: one; app(['check'])"
    )
    env = os.environ | {"JAX_PLATFORMS": platform, "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert result.returncode == 2
    assert re.search(f"JAX cannot start: .*{platform}", result.stdout), result.stderr
    assert result.stdout.count("1 of 1") == 2


def test_another_digest_and_an_error_are_reported(numpy_alone, monkeypatch):
    only(monkeypatch, "softmax", "softmin", "casts")
    shipped = cases.digests()
    monkeypatch.setattr(cases, "digests", lambda: shipped | {"casts": "0"})
    monkeypatch.setattr(sb, "softmin", None)
    result = check("--json")
    causes = {x["case"]: x["cause"] for x in json.loads(result.stdout)["backends"][0]["mismatches"]}
    assert (result.exit_code, list(causes)) == (1, ["softmin", "casts"])
    assert causes["softmin"].startswith("TypeError")
    assert causes["casts"].startswith("no backend has the shipped digest; this one has ")
