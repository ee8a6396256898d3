"""`samebits check`, and with it the digests that guard the bits from release to release."""

import functools
import itertools
import json
import re

import pytest
from typer.testing import CliRunner

import samebits as sb
from samebits.cli import app, backends, cases
from samebits.optim.moments import MOMENT_STORAGES
from samebits.optim.weights import WEIGHT_STORAGES
from samebits.targets import dispatch
from samebits.targets.llvm import ir, plan

from support import HOST, RULES


def check(*arguments):
    return CliRunner().invoke(app, ["check", *arguments], env={"COLUMNS": "200"})


def only(monkeypatch, *names):
    chosen = {name: cases.cases()[name] for name in names}
    monkeypatch.setattr(cases, "cases", lambda: chosen)


@pytest.fixture
def numpy_alone(monkeypatch):
    found = list(itertools.islice(backends.installed(), 2))
    monkeypatch.setattr(backends, "installed", lambda: found)


def test_every_backend_has_the_shipped_digests():
    result = check("--json")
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
        if "params" in case.inputs:
            case.function(case.inputs, True)
    assert {x["weights"] for x in used} == WEIGHT_STORAGES.keys()
    assert {x["moments"] for x in used} == MOMENT_STORAGES.keys()


def loosen(monkeypatch, flags):
    """Let LLVM take liberties with every sum and product."""
    for op in ("add", "sub", "mul"):
        monkeypatch.setitem(ir._FLOAT, op, f"f{op} {flags}")
    monkeypatch.setattr(plan, "_compile", functools.cache(plan._compile.__wrapped__))
    monkeypatch.setattr(dispatch, "_prepared", {})


def test_a_kernel_that_may_reassociate_is_found(numpy_alone, monkeypatch):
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


def test_another_digest_and_an_error_are_reported(numpy_alone, monkeypatch):
    shipped = cases.digests()
    monkeypatch.setattr(cases, "digests", lambda: shipped | {"casts": "0"})
    monkeypatch.setattr(sb, "softmin", None)
    result = check("--json")
    causes = {x["case"]: x["cause"] for x in json.loads(result.stdout)["backends"][0]["mismatches"]}
    assert (result.exit_code, list(causes)) == (1, ["softmin", "casts"])
    assert causes["softmin"].startswith("TypeError")
    assert causes["casts"] == "no backend has the shipped digest"
