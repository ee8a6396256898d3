"""The FSDP2 example, which is killed twice and resumed on other numbers of processes."""

import pathlib
import re
import subprocess
import sys

from distributed.launch import ENVIRONMENT

from kernel_cache import PRELUDE

EXAMPLE = pathlib.Path(__file__).parents[2] / "examples" / "train_fsdp2.py"
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def run(processes, folder, *more):
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    script = f"{PRELUDE}; runpy.run_path({str(EXAMPLE)!r})"
    options = ["--steps=6", "--save-every=2", f"--checkpoints={folder}", *more]
    command = [*torchrun, *LOOPBACK, "--no-python", sys.executable, "-c", script, *options]
    return subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=600)


def test_it_ends_as_a_run_that_never_stopped(tmp_path):
    whole = run(1, tmp_path / "whole")
    assert whole.returncode == 0, whole.stderr
    parts = [
        run(2, tmp_path / "parts", "--crash-in=4"),
        run(3, tmp_path / "parts", "--crash-in=6"),
        run(1, tmp_path / "parts"),
    ]
    assert ["SIGKILL" in x.stderr for x in parts] == [True, True, False]
    assert [x.stdout.count("step") for x in parts] == [1, 1, 1]
    assert "".join(x.stdout for x in parts) == whole.stdout
    assert re.search("digest [0-9a-f]{64}", whole.stdout)
    losses = [float(x) for x in re.findall(r"loss ([\d.]+)", whole.stdout)]
    assert losses[-1] < 0.8 * losses[0]
