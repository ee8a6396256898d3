"""`record`, and `samebits diff` on two records."""

import contextlib
import json
import pathlib
import re

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from samebits.checkpoint import records
from samebits.cli import app
from samebits.torch import record, reproducible

from support import assert_same_bits, threads

RELEASED = pathlib.Path(__file__).with_name("record_1.jsonl")
NUDGES = []


@torch.library.custom_op("record_test::unsteady", mutates_args=())
def unsteady(x: torch.Tensor) -> torch.Tensor:
    """Stands for a kernel that depends on the machine."""
    return x + NUDGES.pop(0)


unsteady.register_autograd(lambda ctx, grad: unsteady(grad))


class Unsteady(nn.Module):
    def forward(self, x):
        return unsteady(x)


def train(middle=nn.Tanh, seed=0, steps=2):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 3), nn.Sequential(middle()), nn.Dropout(0.5))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        model(torch.randn(4, 5)).sum().backward()
        optimizer.step()
    return list(model.parameters())


def recorded(path, work=train, scope=contextlib.nullcontext, **options):
    with scope(), record(path):
        work(**options)
    return path


def diff(*arguments):
    return CliRunner().invoke(app, ["diff", *map(str, arguments)], catch_exceptions=False)


def differences(a, b):
    result = diff(a, b, "--json")
    assert result.exit_code == 1
    return json.loads(result.stdout)["differences"]


@pytest.mark.parametrize("scope", [contextlib.nullcontext, reproducible])
def test_recording_changes_no_bit_and_equal_runs_have_equal_records(tmp_path, scope):
    with scope():
        expected = train()
        with record(tmp_path / "a"):
            assert_same_bits(train(), expected)
    with record(tmp_path / "b"), scope():  # In the other order.
        train()
    result, count = diff(tmp_path / "a", tmp_path / "b"), len(list(records.read(tmp_path / "a")))
    assert result.exit_code == 0
    assert re.fullmatch(rf"The same: {count} operations, [1-9]\d* of them .*\n", result.stdout)
    assert count > 20


@pytest.mark.parametrize(("nudges", "step"), [([0, 0, 1e-6, 0], "1"), ([0, 1e-6, 0, 0], "0, back")])
def test_diff_names_the_operation_with_its_module_line_shapes_and_step(tmp_path, nudges, step):
    NUDGES[:] = [0, 0, 0, 0, *nudges]
    result = diff(*(recorded(tmp_path / name, middle=Unsteady) for name in "ab"))
    assert result.exit_code == 1
    line = Unsteady.forward.__code__.co_firstlineno + 1
    for part in (
        "has the same inputs in both runs, and different results:\n  record_test::unsteady\n",
        f"step    {step}",
        "module  Sequential.1.0\n",
        f"line    {__file__}:{line}\n",
        "inputs  float32[4, 3]\n",
    ):
        assert part in result.stdout


def test_it_finds_where_stock_torch_depends_on_the_threads(tmp_path, monkeypatch):
    x = torch.randn(10, 100_003, generator=torch.Generator().manual_seed(0))
    for count in (1, 3):
        with threads(count, monkeypatch):
            for scope in contextlib.nullcontext, reproducible:
                recorded(
                    tmp_path / f"{scope.__name__}{count}", lambda: [y.sum() for y in -x], scope
                )
    (found,) = differences(*tmp_path.glob("nullcontext*"))
    assert (found["kind"], found["a"]["name"]) == ("results", "sum")
    assert diff(*tmp_path.glob("reproducible*")).exit_code == 0


def test_it_says_whose_kernel_ran(tmp_path):
    x, allowing = torch.arange(999) / 64, lambda: reproducible(allow=["exp"])
    ours, stock = (
        recorded(tmp_path / s.__name__[1:-1], x.exp, s) for s in (reproducible, allowing)
    )
    assert "B used torch's own kernel, and A did not" in diff(ours, stock).stdout


def test_another_seed_program_or_length_is_told_from_an_unsteady_kernel(tmp_path):
    first = recorded(tmp_path / "first")
    others = {"inputs": {"seed": 1}, "operation": {"middle": nn.ReLU}, "end": {"steps": 1}}
    for kind, options in others.items():
        other = recorded(tmp_path / kind, **options)
        assert [x["kind"] for x in differences(first, other)] == [kind]
        assert diff(other, first).stdout.startswith("Operation ")


def test_a_record_streams_and_can_be_read_wherever_it_is_cut(tmp_path):
    with record(tmp_path / "whole"):
        torch.ones(3).exp()
        whole = (tmp_path / "whole").read_bytes()
    assert [x.name for x in records.read(tmp_path / "whole")] == ["ones", "exp"]
    for end in range(whole.index(b"\n"), len(whole)):
        (tmp_path / "cut").write_bytes(whole[:end])
        complete = whole[: end + 1].count(b"\n") - 1
        assert len(list(records.read(tmp_path / "cut"))) == complete


def test_garbage_is_not_hashed_and_the_place_of_an_option_counts(tmp_path):
    def work(low=None, high=None):
        torch.full([300], low or high)  # Its memory is free again at once.
        torch.ones(1).resize_(300).add(torch.empty(300)).clamp(low, high)

    a, b = recorded(tmp_path / "a", work, low=4.0), recorded(tmp_path / "b", work, high=4.0)
    assert [(x["kind"], x["a"]["name"]) for x in differences(a, b)] == [("inputs", "clamp")]


def test_two_records_of_nothing_are_not_the_same(tmp_path):
    result = diff(*(recorded(tmp_path / name, lambda: None) for name in "ab"))
    assert (result.exit_code, "hold no operation" in result.stderr) == (2, True)


def test_a_released_record_equals_a_new_one(tmp_path):
    assert diff(RELEASED, recorded(tmp_path / "new", scope=reproducible)).exit_code == 0


def test_a_record_survives_an_editor(tmp_path):
    text = RELEASED.read_bytes().replace(b"\n", b"\r\n")
    (tmp_path / "edited").write_bytes(b"\xef\xbb\xbf" + text + b"\r\n")
    assert diff(RELEASED, tmp_path / "edited").exit_code == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace('"version": 1', '"version": 2'), "Upgrade samebits"),
        (lambda text: '{"loss": 1}\n', "samebits run --record"),
        (lambda text: "PK", "samebits run --record"),
        (lambda text: text.replace('"inputs"', "", 1), "line 2, is no line of a record"),
        (lambda text: text.replace('"inputs":[', '"inputs":[1,', 1), "is no line of a record"),
    ],
)
def test_what_is_no_record_is_named(tmp_path, change, message):
    (tmp_path / "bad").write_text(change(RELEASED.read_text()))
    result = diff(RELEASED, tmp_path / "bad")
    assert result.exit_code == 2
    assert message in result.stderr


def test_a_name_cannot_steer_the_terminal(tmp_path):
    (tmp_path / "odd").write_text(RELEASED.read_text().replace('"name":"', '"name":"\\u001b[2J'))
    output = diff(RELEASED, tmp_path / "odd").stdout
    assert "\\x1b[2J" in output
    assert "\x1b" not in output
