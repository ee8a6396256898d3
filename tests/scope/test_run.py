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

OURS, STOCK = str(reproducible()(script.draw)()), str(script.draw())
FOLDER = pathlib.Path(script.__file__).parent


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=FOLDER, capture_output=True, text=True, timeout=300)


def run(*arguments):
    return python("-m", "samebits", "run", *arguments)


def test_a_module_gets_its_arguments_and_its_exit_code_is_passed_on():
    done = run("--allow", "_fft_r2c", "-m", "script", "--stock", "a b", "-m", "--help")
    assert (done.returncode, done.stderr) == (7, "")
    assert done.stdout == f"['--stock', 'a b', '-m', '--help'] {OURS}\n"
    assert OURS != STOCK


def test_an_error_is_printed_as_by_python_and_the_record_goes_up_to_it(tmp_path):
    done = run("--record", tmp_path / "run", "script.py", "x")
    assert done.returncode == 1
    assert done.stderr.splitlines()[1].startswith(f'  File "{script.__file__}"')
    assert "samebits run --allow _fft_r2c" in done.stderr
    assert [x.name for x in records.read(tmp_path / "run")][-1] == "ones"


def test_stock_leaves_the_kernels_alone(tmp_path):
    done = run("--stock", "--record", tmp_path / "run", "script.py", "x")
    assert (done.returncode, done.stdout) == (7, f"['x'] {STOCK}\n")
    assert [x.name for x in records.read(tmp_path / "run")][-1] == "_fft_r2c"


def test_threads_and_spawned_processes_are_covered_and_exit_handlers_find_the_script():
    assert run("script.py", "everywhere").stdout.split() == [OURS, OURS, OURS, "Saved"]


def test_under_torchrun_each_rank_has_its_record(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    command = "-m", "samebits", "run", f"--record={tmp_path / 'run.jsonl'}", "script.py", "rank"
    done = python("-m", "torch.distributed.run", *launch, *command)
    assert done.stdout.split() == [OURS] * 2, done.stderr
    assert sorted(os.listdir(tmp_path)) == ["run.0.jsonl", "run.1.jsonl"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["package.train"], "put -m before its name"),
        (["--allow", "eigh!", script.__file__], "not an operation of torch"),
        (["--record", script.__file__, script.__file__], "would overwrite the script"),
        (["--stock", "--record", "no/such/folder", script.__file__], "No such file"),
    ],
)
def test_mistakes_stop_it_before_the_script_starts(arguments, message):
    result = CliRunner().invoke(app, ["run", *arguments], catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
