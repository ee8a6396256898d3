"""`samebits run`, in processes of its own."""

import os
import pathlib
import socket
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from samebits.checkpoint import records
from samebits.cli import app
from samebits.torch import reproducible

from scope import script
from support import some

OURS, STOCK = str(reproducible()(script.draw)()), str(script.draw())
FOLDER = pathlib.Path(script.__file__).parent


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=FOLDER, capture_output=True, text=True, timeout=300)


def run(*arguments):
    return python("-m", "samebits", "run", *arguments)


def test_a_module_gets_its_arguments_and_its_exit_code_is_passed_on():
    done = run("--allow", "mode,i0", "-m", "script", "--stock", "a b", "-m", "--help")
    assert (done.returncode, done.stderr) == (7, "")
    assert done.stdout == f"['--stock', 'a b', '-m', '--help'] {OURS}\n"
    assert OURS != STOCK


def test_an_error_is_printed_as_by_python_and_the_record_goes_up_to_it(tmp_path):
    done = run("--record", tmp_path / "run", "script.py", "x")
    assert done.returncode == 1
    assert done.stderr.splitlines()[1].startswith(f'  File "{script.__file__}"')
    assert "samebits run --allow i0" in done.stderr
    assert [x.name for x in records.read(tmp_path / "run")][-1] == "ones"


def test_stock_leaves_the_kernels_alone(tmp_path):
    done = run("--stock", "--record", tmp_path / "run", "script.py", "x")
    assert (done.returncode, done.stdout) == (7, f"['x'] {STOCK}\n")
    assert [x.name for x in records.read(tmp_path / "run")][-1] == "i0"


def test_threads_and_spawned_processes_are_covered(tmp_path):
    assert run("--record", tmp_path / "run", "script.py", "everywhere").stdout.split() == [OURS] * 2
    assert os.listdir(tmp_path) == ["run"]


@pytest.mark.parametrize("is_outside", some([False, True], [False]))
def test_with_torchrun_each_rank_is_covered_and_has_its_record(tmp_path, is_outside):
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    launch = "-m", "torch.distributed.run", "--nproc-per-node=2", *place
    ours = "-m", "samebits", "run", f"--record={tmp_path / 'run.jsonl'}"
    done = python(*(ours + launch if is_outside else launch + ours), "script.py", "rank")
    assert done.stdout.split() == [OURS] * 2, done.stderr
    assert sorted(os.listdir(tmp_path)) == [
        "run.0.jsonl",
        "run.1.jsonl",
        *["run.jsonl"] * is_outside,
    ]


def test_a_child_is_covered_and_the_users_own_start_up_file_runs(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('started')")
    (tmp_path / "link").symlink_to(sys.prefix)
    child = [str(tmp_path / "link/bin/python"), "script.py", "rank"]
    (tmp_path / "parent.py").write_text(f"import subprocess; subprocess.run({child})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), os.pathsep)
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    assert run(tmp_path / "parent.py").stdout.split() == ["started"] * 3 + [OURS]


@pytest.mark.full
def test_pythons_flags_and_the_record_outlast_an_exec(tmp_path):
    again = [sys.executable, "script.py", "rank"]
    (tmp_path / "first.py").write_text(f"import os; assert 0; os.execv({again[0]!r}, {again})")
    done = python("-O", "-m", "samebits", "run", f"--record={tmp_path}/run", tmp_path / "first.py")
    assert done.stdout.split() == [OURS]
    assert next(records.read(tmp_path / "run")).name == "randn"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["package.train"], "put -m before its name"),
        (["python", "script.py"], "Leave out 'python'"),
        (["torchrun", "script.py"], "torchrun OPTIONS -m samebits run SCRIPT"),
        (["--allow", "eigh!", "script.py"], "not an operation of torch"),
        (["--record", "{}", "script.py"], "which is no record"),
    ],
)
def test_mistakes_stop_it_before_the_script_starts(arguments, message, tmp_path):
    (tmp_path / "precious").write_text("{}")
    done = run(*(x.format(tmp_path / "precious") for x in arguments))
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_a_script_without_the_command_is_not_taken_for_train():
    result = CliRunner().invoke(app, ["train.py"], env={"COLUMNS": "200"})
    assert result.exit_code == 2
    assert "samebits run train.py" in result.stderr
