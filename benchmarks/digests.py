"""Prints stock torch's digests beside ours, for one small GPT-2 in several settings.

A run draws its weights and takes three steps of four micro-batches. It needs an x86-64 CPU.
"""

import contextlib
import os
import subprocess
import sys

NO_VECTORS = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE"}
TRAINING = {
    "1 thread": (1, {"OMP_NUM_THREADS": "1"}),
    "2 threads": (1, {"OMP_NUM_THREADS": "2"}),
    "1 thread, without AVX": (1, {"OMP_NUM_THREADS": "1", **NO_VECTORS}),
    "2 processes with DDP": (2, {"OMP_NUM_THREADS": "1"}),
}
"""For each setting, its processes and their environment."""
COUNT = 4


def train(model, tokens, is_ours):
    import torch

    from samebits.torch import micro_batches

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if size > 1 else model
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for batches in tokens:
        for i in micro_batches(wrapped, COUNT) if is_ours else range(rank, COUNT, size):
            loss = wrapped(batches[i], labels=batches[i]).loss
            (loss if is_ours else loss * size / COUNT).backward()
        optimizer.step()
        optimizer.zero_grad()
    return dict(model.state_dict())


def digests(is_ours):
    """Those of a prompt's logits, alone and in a batch, and that of the trained weights."""
    import torch
    import transformers as hf

    import samebits as sb
    from samebits.torch import reproducible

    hf.logging.set_verbosity_error()
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
    config = hf.GPT2Config(vocab_size=1000, n_embd=256, n_layer=2, n_head=4, **rates)
    with reproducible() if is_ours else contextlib.nullcontext():
        torch.manual_seed(0)
        model, tokens = hf.GPT2LMHeadModel(config), torch.randint(1000, (3, COUNT, 8, 64))
        logits = [model(tokens[0, 0, :rows, :3]).logits[0].detach() for rows in (1, 8)]
        return [sb.digest(x)[:8] for x in (*logits, train(model, tokens, is_ours))]


def worker():
    import torch.distributed as dist

    from samebits.targets import machine
    from samebits.targets.llvm import target

    if NO_VECTORS.items() <= os.environ.items():  # Our kernels too get only SSE2.
        plain = machine.Machine(machine.host().triple, "x86-64", hardware_flush=True)
        target.host = lambda: plain
    dist.init_process_group("gloo")
    found = digests(is_ours=False) + digests(is_ours=True)
    if dist.get_rank() == 0:
        print(*found)
    dist.destroy_process_group()


def main():
    print("| Digest of | Setting | Stock torch | samebits |\n|---|---|---|---|")
    for setting, (processes, environment) in TRAINING.items():
        launch = "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
        command = sys.executable, "-m", *launch, f"--nproc-per-node={processes}", __file__
        found = subprocess.check_output(command, env=os.environ | environment, text=True).split()
        print(f"| The weights | {setting} | `{found[2]}` | `{found[5]}` |", flush=True)
        if setting == "1 thread":
            logits = found
    for i, setting in enumerate(["Alone", "In a batch of 8"]):
        print(f"| A prompt's logits | {setting} | `{logits[i]}` | `{logits[3 + i]}` |")


if __name__ == "__main__":
    worker() if "RANK" in os.environ else main()
