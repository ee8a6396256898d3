"""A script that knows nothing of the scope, for test_run.py. Its arguments say what it does."""

import concurrent.futures
import multiprocessing
import os
import sys

import torch


def draw():
    torch.manual_seed(0)
    return torch.randn(64).sum().item()


AT_IMPORT = draw()


def drawn_at_import():
    return AT_IMPORT


def everywhere():
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn) as processes:
        print(processes.submit(drawn_at_import).result())
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        print(threads.submit(draw).result())


def rank():
    os.write(1, f"{AT_IMPORT}\n".encode())


if __name__ == "__main__":
    if sys.argv[1] in ("everywhere", "rank"):
        globals()[sys.argv[1]]()
    else:
        print(sys.argv[1:], AT_IMPORT)
        torch.special.i0(torch.ones(4))
        sys.exit(7)
