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

from support import RULES


def check(*arguments):
    return CliRunner().invoke(app, ["check", *arguments], env={"COLUMNS": "200"})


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


def test_every_rule_and_storage_has_a_case():
    assert cases.digests().keys() == cases.cases().keys()
    assert RULES.keys() <= {name.partition(",")[0] for name in cases.cases()}
    states = [case.inputs.get("state") for case in cases.cases().values()]
    slots = " ".join(s for x in states if isinstance(x, sb.OptimizerState) for s in x.buffers)
    assert all((storage.slot or "") in slots for storage in WEIGHT_STORAGES.values())
    assert all(storage.suffix in slots for storage in MOMENT_STORAGES.values())


def test_a_kernel_that_may_reassociate_is_found(numpy_alone, monkeypatch):
    for op in ("add", "mul"):
        monkeypatch.setitem(ir._FLOAT, op, f"f{op} reassoc contract")
    monkeypatch.setattr(plan, "_compile", functools.cache(plan._compile.__wrapped__))
    monkeypatch.setattr(dispatch, "_prepared", {})
    result = check()
    assert result.exit_code == 1
    assert re.search(r"NumPy cpu llvm: adamw: \S+\[\d+, \d+\] is \S+, not \S+", result.stdout)
    assert "NumPy cpu eager:" not in result.stdout


def test_another_digest_and_an_error_are_reported(numpy_alone, monkeypatch):
    shipped = cases.digests()
    monkeypatch.setattr(cases, "digests", lambda: shipped | {"casts": "0"})
    monkeypatch.setattr(sb, "softmin", None)
    result = check("--json")
    causes = {x["case"]: x["cause"] for x in json.loads(result.stdout)["backends"][0]["mismatches"]}
    assert (result.exit_code, list(causes)) == (1, ["softmin", "casts"])
    assert causes["softmin"].startswith("TypeError")
    assert causes["casts"] == "no backend has the shipped digest"
