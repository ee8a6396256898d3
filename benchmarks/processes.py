"""A step with `micro_batches` on 2 processes, against stock FSDP2 and DDP, accumulating alike.

    torchrun --standalone --nproc-per-node=2 benchmarks/processes.py [costs]

With `costs` it holds the bytes sent and the peak memory against the manual's formulas, on Linux.
"""

import contextlib
import ctypes
import functools
import os
import pathlib
import re
import sys

import harness
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from samebits.torch import micro_batches, reproducible
from samebits.torch.batches.sums import BUCKET

WORDS, WIDTH, DEPTH, COUNT = 4096, 512, 6, 6


class Transformer(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        layer = functools.partial(nn.TransformerEncoderLayer, WIDTH, 8, 4 * WIDTH, batch_first=True)
        self.layers = nn.Sequential(*(layer(dropout=0.0) for _ in range(depth)))

    def forward(self, tokens):
        logits = self.head(self.layers(self.words(tokens[:, :-1])))
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def wrapped(wrapper, depth=DEPTH, dtype=torch.float32):
    model = Transformer(depth).to(dtype)
    if wrapper == "DDP":
        return DistributedDataParallel(model)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*model.layers, model]:
        fully_shard(module, mesh=mesh)
    return model


def ours(model, tokens):
    for i in micro_batches(model, COUNT):
        model(tokens[i]).backward()


def stock(model, tokens, *, syncs_each):
    world = dist.get_world_size()
    for i in range(dist.get_rank(), COUNT, world):
        with contextlib.ExitStack() as stack:
            syncs = syncs_each or i + world >= COUNT
            if not isinstance(model, DistributedDataParallel):
                model.set_requires_gradient_sync(syncs)
            elif not syncs:
                stack.enter_context(model.no_sync())
            (model(tokens[i]) * world / COUNT).backward()


EACH, LAST = (functools.partial(stock, syncs_each=x) for x in (True, False))


def stepper(wrapper, tokens, accumulate):
    model = wrapped(wrapper)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        accumulate(model, tokens)
        optimizer.step()
        optimizer.zero_grad()

    return step


def report(*cells):
    if dist.get_rank() == 0:
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def speeds():
    """The peer is the faster of reducing after each micro-batch, and after the last only."""
    report(
        "Wrapper", "Tokens", "Each, s", "Last, s", "Ours, s", "Speed", "In the scope, s", "Speed"
    )
    for wrapper in ("FSDP2", "DDP"):
        for rows in (4, 1):
            make = functools.partial(stepper, wrapper, torch.randint(WORDS, (COUNT, rows, 129)))
            rivals = make(EACH), make(LAST), make(ours), reproducible()(make(ours))
            each, last, *own = harness.median_times(*rivals, turns=7, before=dist.barrier)
            figures = [each, last, *(x for time in own for x in (time, min(each, last) / time))]
            report(wrapper, f"{rows}x128", *(f"{x:.2f}" for x in figures))


def counter(file, name):
    return int(re.search(rf"{name}:\s*(\d+)", pathlib.Path("/proc/self", file).read_text())[1])


def cost(accumulate, model, tokens):
    """The bytes that this process writes to its sockets, and by how many its memory peaks."""
    for _ in range(3):
        model.zero_grad()
        pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        written, held = counter("io", "wchar"), counter("status", "VmRSS")
        accumulate(model, tokens)
        dist.barrier()
    return counter("io", "wchar") - written, 1024 * (counter("status", "VmHWM") - held)


def costs():
    """In bfloat16. FSDP2's bytes include the weights, which it gathers twice but for the root's."""
    ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD: freed tensors leave the process.
    world, tokens = dist.get_world_size(), torch.randint(WORDS, (COUNT, 1, 9))
    report("Wrapper", "Sent, MB", "Formula", "Stock's", "Peak over stock's, MB", "Formula")
    for wrapper, peer in (("FSDP2", EACH), ("DDP", LAST)):
        model = wrapped(wrapper, 24, torch.bfloat16)
        count = sum(x.numel() for x in model.parameters())
        rounds, share = COUNT // world, 2 * (world - 1) / world
        if wrapper == "DDP":
            sent, extra = (rounds + 1) * share * count, 4 * count / world + 2 * BUCKET
        else:
            weights = count + sum(x.numel() for x in model.layers.parameters())
            sent, extra = rounds * share * (count + weights), 2 * count / world + 2 * BUCKET
        (own_sent, own_peak), (peer_sent, peer_peak) = (
            cost(x, model, tokens) for x in (ours, peer)
        )
        figures = own_sent, sent, peer_sent, own_peak - peer_peak, extra
        report(f"{wrapper}, {count / 1e6:.0f}M", *(f"{x / 1e6:.0f}" for x in figures))


dist.init_process_group("gloo")
(costs if sys.argv[1:] == ["costs"] else speeds)()
dist.barrier()
os._exit(0)  # A thread of gloo may abort the process during Python's shutdown.
