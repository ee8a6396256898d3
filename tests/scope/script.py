"""A script that knows nothing of the scope, for test_run.py. Its arguments say what it does."""

import atexit
import concurrent.futures
import multiprocessing
import os
import pickle
import sys

import torch


def draw():
    torch.manual_seed(0)
    return torch.randn(64).sum().item()


def everywhere():
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn) as processes:
        print(draw(), processes.submit(draw).result())
    atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Saved()))).__name__))
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        print(threads.submit(draw).result())


class Saved:
    pass


def rank():
    os.write(1, f"{draw()}\n".encode())


if __name__ == "__main__":
    if sys.argv[1] in ("everywhere", "rank"):
        globals()[sys.argv[1]]()
    else:
        print(sys.argv[1:], draw())
        torch.fft.rfft(torch.ones(4))
        sys.exit(7)
