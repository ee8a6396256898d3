"""`samebits train`, as a user runs it."""

import io
import os
import re
import tracemalloc

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import samebits as sb
from samebits.cli import app, backends, model, replay, sampling, training
from samebits.cli.text import Text, opening
from samebits.targets import dispatch
from samebits.targets.llvm import plan

from support import some

TINY = model.Sizes(width=16, hidden=16, context=8, vocabulary=256)


def train(*arguments):
    return CliRunner().invoke(app, ["train", *map(str, arguments)], env={"COLUMNS": "400"})


def rows(output):
    found = re.findall(r"^ +(\S+) +\w*float\d+ +([\d.]+) +([\d.]+)", output, re.MULTILINE)
    return {name: (float(size), float(loss)) for name, size, loss in found}


def replay_on(monkeypatch, wanted):
    found = list(filter(wanted, backends.installed(accelerators=False)))
    monkeypatch.setattr(backends, "installed", lambda accelerators: found)


@pytest.fixture
def tiny(monkeypatch):
    """A small model that learns fast, on two cores."""
    fast = sb.schedules.cosine(5e-3, 250, 5e-4, warmup_steps=5)
    monkeypatch.setattr(sb.schedules, "cosine", lambda *arguments, **options: fast)
    monkeypatch.setattr(training, "SIZES", TINY)
    monkeypatch.setattr(sampling, "LENGTH", 30)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1}, raising=False)


@pytest.mark.parametrize("recipe", some(training.RECIPES, ["master"]))
def test_every_library_replays_the_run(recipe, tiny, monkeypatch):
    """`samebits check --full` has JAX's eager mode, which compiles for over a minute."""
    replay_on(monkeypatch, lambda backend: str(backend) != "JAX cpu eager")
    result = train("--recipe", recipe, "--steps", 2)
    assert result.exit_code == 0, result.output
    digest = re.search(r"^[0-9a-f]{64}$", result.output, re.MULTILINE)[0]
    found = re.findall(rf"(\w+) \S+ +(\w+) +(\d|its own) +{digest[:20]}", result.output)
    assert ", ".join(map(" ".join, found)) == (
        "NumPy eager its own, NumPy compiled 1, NumPy compiled 2, torch eager 1, torch eager 2, "
        "torch compiled 1, torch compiled 2, JAX compiled 1, JAX compiled 2"
    )
    assert "Another version has another text" in result.output


def test_compare_prints_every_recipe(tiny, tmp_path, monkeypatch):
    replay_on(monkeypatch, lambda backend: str(backend) == "NumPy cpu llvm")
    monkeypatch.setattr(training, "POINTS", 2)
    sizes = dict(zip(training.RECIPES, [16, 14, 10, 8, 7.06, 16, 12], strict=True))
    result = train("--compare", "--steps", 30, "--seeds", 2, "--plot", tmp_path / "curves.png")
    assert result.exit_code == 0, result.output
    table = rows(result.output)
    assert {name: size for name, (size, _) in table.items()} == pytest.approx(sizes, abs=0.02)
    wide = table["float32"][1]
    assert all(loss == pytest.approx(wide, rel=0.02) and loss < 4.5 for _, loss in table.values())
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_any_file_is_learned_and_sampled_safely(tiny, tmp_path, monkeypatch):
    replay_on(monkeypatch, lambda backend: str(backend) == "NumPy cpu llvm")
    (tmp_path / "text").write_bytes(b"[/red]\x1b\xff\r\n" * 18)
    result = train(tmp_path / "text", "--steps", 250)
    assert (result.exit_code, rows(result.output)["master"][1] < 0.5) == (0, True)
    assert "Sample: [/red]?\ufffd [/red]?\ufffd [/red]?\ufffd\n" in result.output
    assert "Python" not in result.output
    assert sampling.printable("größer\u202e".encode(), "ascii") == "gr??er?"


def test_replays_that_agree_but_not_with_the_run_fail(tiny, monkeypatch):
    replay_on(monkeypatch, lambda backend: str(backend) == "NumPy cpu llvm")
    monkeypatch.setattr(replay.Replay, "digest", lambda *arguments: "0")
    result = train("--steps", 1)
    assert (result.exit_code, "The digests differ" in result.output) == (1, True)


def test_a_library_that_cannot_start_is_named(batches, monkeypatch):
    found = [backends._broken("torch", OSError())]
    monkeypatch.setattr(backends, "installed", lambda accelerators: found)
    result = train("--steps", 1)
    assert (result.exit_code, "torch cannot start" in result.output) == (0, True)


@pytest.mark.parametrize("before", ["5", None])
def test_threads_take_effect_and_are_restored(before, monkeypatch):
    """Each library's plans are cut for the threads, and a step of the model has work for two."""
    monkeypatch.setenv("OMP_NUM_THREADS", before or "")
    if before is None:
        monkeypatch.delenv("OMP_NUM_THREADS")
    counts, own, real = set(), torch.get_num_threads(), plan.Plan.__init__

    def note(self, *arguments, threads=0, called=None, **options):
        real(self, *arguments, threads=threads or 1, called=called, **options)
        if threads and called is None and self.chunks > 1:
            counts.add(threads)

    def stepper(run, compiled):
        def step(x):
            sizes = training.SIZES
            shape = training.BATCH, model.HEADS, sizes.context, sizes.width // model.HEADS
            q = x["params"]["tokens"].reshape(shape)
            return {"y": sb.attention(q, q, q, causal=True)}

        return step

    monkeypatch.setattr(plan.Plan, "__init__", note)
    monkeypatch.setattr(training.Run, "stepper", stepper)
    monkeypatch.setattr(dispatch, "_prepared", type(dispatch._prepared)())
    run, text = training.Run("master", 1, 0), Text(io.BytesIO(bytes(180)))
    for backend in (x for x in backends.installed(accelerators=False) if x.target == "llvm"):
        for threads in (1, 2):
            counts.clear()
            replay.Replay(backend, threads).digest(run, text, 1, lambda: None)
            assert counts == {threads}, backend
    assert (os.environ.get("OMP_NUM_THREADS"), torch.get_num_threads()) == (before, own)


@pytest.fixture
def batches(monkeypatch):
    """The tokens and labels that the model is given, which then learns nothing."""
    seen = []

    def note(params, tokens, labels, compiled=True):
        seen.append((tokens, labels))
        return 1.0

    def gradients(loss, params, scale):
        loss(params)
        return params

    monkeypatch.setattr(model, "loss", note)
    monkeypatch.setattr(training, "gradients", gradients)
    monkeypatch.setattr(sampling, "LENGTH", 0)
    monkeypatch.setattr(backends, "installed", lambda accelerators: [])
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
    labels = batches[-1][1]
    assert (result.exit_code, len(labels), bytes(labels[0, -8:].tolist())) == (0, 128, b"\0the end")
    assert peak < 50_000_000


@pytest.mark.parametrize("source", ["small file", "large file", "pipe"])
def test_every_source_gives_the_same_windows(source, tmp_path, batches, monkeypatch):
    """The text is as short as it may be, so the held-out window begins before the last tenth."""
    data, path = bytes(range(180)), tmp_path / "text"
    path.write_bytes(data)
    if source == "large file":
        monkeypatch.setattr("samebits.cli.text.SMALL", 179)
    reader, writer = os.pipe()
    os.write(writer, data)
    os.close(writer)
    result = train(f"/dev/fd/{reader}" if source == "pipe" else path, "--steps", 1)
    os.close(reader)
    assert result.exit_code == 0, result.output
    (tokens, labels), (held_out, their_labels) = batches
    assert tokens.tolist() == [list(range(i, i + 64)) for i in (58, 34, 82, 75)]
    assert (labels == tokens + 1).all()
    assert held_out.tolist() == [list(range(115, 179))]
    assert their_labels.tolist() == [[-100] * 46 + list(range(162, 180))]


def test_no_step_sees_the_last_tenth():
    run, text = training.Run("master", 200, 0), Text(io.BytesIO(bytes(range(180))))
    assert max(run.batch(text, step)[1].max() for step in range(run.steps)) == 161


def test_a_file_that_shrinks(tmp_path, monkeypatch):
    (tmp_path / "text").write_bytes(bytes(1000))
    monkeypatch.setattr("samebits.cli.text.SMALL", 0)
    with opening(tmp_path / "text") as text:
        os.truncate(tmp_path / "text", 500)
        with pytest.raises(OSError, match="has shrunk"):
            text.windows(np.array([0, 495]), 8)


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
