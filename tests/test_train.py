"""`samebits train`, as a user runs it."""

import os
import re
import tracemalloc

import numpy as np
import pytest
from typer.testing import CliRunner

import samebits as sb
from samebits.cli import app, backends, model, training
from samebits.cli.text import opening


def train(*arguments):
    return CliRunner().invoke(app, ["train", *map(str, arguments)], env={"COLUMNS": "200"})


def rows(output):
    found = re.findall(r"^ +(\S+) +\w*float\d+ +([\d.]+) +([\d.]+)", output, re.MULTILINE)
    return {name: (float(size), float(loss)) for name, size, loss in found}


def test_compare_prints_every_recipe_and_equal_digests(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "REPLAYED_STEPS", 2)
    monkeypatch.setattr(training, "POINTS", 3)
    result = train("--compare", "--steps", 300, "--plot", tmp_path / "curves.png")
    assert result.exit_code == 0, result.output
    table = rows(result.output)
    assert list(table) == list(training.RECIPES)
    assert [size for size, _ in table.values()] == [16, 14, 10, 8, 7.06, 16, 12]
    wide = table["float32"][1]
    assert table.pop("nearest")[1] > 1.03 * wide
    assert all(loss == pytest.approx(wide, rel=0.01) and loss < 4 for _, loss in table.values())
    digests = re.findall(r"\b[0-9a-f]{20}\b", result.output)
    assert (len(digests), len(set(digests))) == (6, 1)
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_any_file_is_learned_and_differing_digests_fail(tmp_path, monkeypatch):
    path = tmp_path / "text"
    path.write_bytes("größer\r\n".encode("utf-16") * 200)
    calls = iter(range(100))
    monkeypatch.setattr(sb, "digest", lambda tree: str(next(calls)))
    monkeypatch.setattr(training, "REPLAYED_STEPS", 0)
    result = train(path, "--steps", 300)
    assert rows(result.output)["master"][1] < 0.5
    assert (result.exit_code, "The digests differ" in result.output) == (1, True)


@pytest.fixture
def batches(monkeypatch):
    """The windows that the model is given, which then learns nothing and is replayed on NumPy."""
    seen = []

    def note(params, contexts, labels, scale=1.0):
        seen.append(np.column_stack([contexts, labels]))
        return 1.0, {name: np.zeros_like(x) for name, x in params.items()}

    monkeypatch.setattr(model, "loss_and_grads", note)
    numpy = next(backends.installed())
    monkeypatch.setattr(backends, "installed", lambda accelerators: [numpy])
    monkeypatch.setattr(training, "REPLAYED_STEPS", 0)
    return seen


def test_a_large_file_stays_on_the_disk(tmp_path, batches):
    with open(tmp_path / "text", "wb") as file:
        file.seek(200_000_000)
        file.write(b"the end")
    tracemalloc.start()
    try:
        result = train(tmp_path / "text", "--steps", 1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (result.exit_code, batches[-1][-1].tobytes()) == (0, b"\0\0the end")
    assert peak < 50_000_000


@pytest.mark.parametrize("source", ["small file", "large file", "pipe"])
def test_every_source_gives_the_same_windows(source, tmp_path, batches, monkeypatch):
    data, path = np.random.default_rng(1).bytes(1000), tmp_path / "text"
    path.write_bytes(data)
    if source == "large file":
        monkeypatch.setattr("samebits.cli.text.SMALL", 999)
    reader, writer = os.pipe()
    os.write(writer, data)
    os.close(writer)
    result = train(f"/dev/fd/{reader}" if source == "pipe" else path, "--steps", 1)
    os.close(reader)
    assert result.exit_code == 0, result.output
    starts = np.random.default_rng(0)
    model.initial_params(starts, "bfloat16")
    for batch, wanted in zip(
        batches, [starts.integers(892, size=128), range(900, 992)], strict=True
    ):
        assert [row.tobytes() for row in batch] == [data[i : i + 9] for i in wanted]


def test_a_file_that_shrinks(tmp_path, monkeypatch):
    (tmp_path / "text").write_bytes(bytes(1000))
    monkeypatch.setattr("samebits.cli.text.SMALL", 0)
    with opening(tmp_path / "text") as text:
        os.truncate(tmp_path / "text", 500)
        with pytest.raises(OSError, match="has shrunk"):
            text.windows(np.array([0, 495]))


def test_an_endless_stream_is_refused(monkeypatch):
    monkeypatch.setattr("samebits.cli.text.MAX_STREAM", 100_000)
    result = train("/dev/zero")
    assert (result.exit_code, "Write the text to a file" in result.output) == (2, True)


def test_bad_arguments_are_explained(tmp_path):
    (tmp_path / "short").write_text("hello")
    for arguments, message in [
        ([tmp_path / "short"], "it has 5 bytes"),
        ([tmp_path / "missing"], "does not exist"),
        (["--recipe", "fast"], "choose from float32"),
        (["--plot", tmp_path / "curves.doc"], "end the name in .png"),
        (["--plot", tmp_path / "nowhere" / "curves.png"], "there is no folder"),
    ]:
        result = train(*arguments)
        assert (result.exit_code, message in result.output) == (2, True), result.output
