"""Trains a byte-level transformer in bfloat16 under FSDP2, and resumes on any number of processes.

The first run below loses a process in step 25. The others go on from the last checkpoint, and end
in the digest of a run that never stopped.

    torchrun --standalone --nproc-per-node=2 examples/train_fsdp2.py --crash-in 25
    torchrun --standalone --nproc-per-node=3 examples/train_fsdp2.py --crash-in 45
    torchrun --standalone --nproc-per-node=1 examples/train_fsdp2.py
"""

import argparse
import os
import pathlib
import signal
import sys
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import samebits as sb
from samebits.torch import AdamW, micro_batches, reproducible, to_functional

LENGTH, WIDTH, MICRO_BATCHES = 32, 64, 6


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, 0.1, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, tokens):
        x = self.words(tokens) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, x.device, x.dtype)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(x)


def state_of(model, optimizer):
    """The generator is part of it, since the data and the dropout come from it."""
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "generator": torch.get_rng_state()}


def resume(model, optimizer, folder):
    """A checkpoint is whole once it has its metadata."""
    if saved := sorted(folder.glob("*/.metadata")):
        dcp.load(state := state_of(model, optimizer), checkpoint_id=saved[-1].parent)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        torch.set_rng_state(state["generator"])


def report(line):
    if dist.get_rank() == 0:
        print(line, flush=True)


@reproducible()
def train(args):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    torch.manual_seed(0)
    model = Transformer().to(device, torch.bfloat16)
    for module in [*model.layers, model]:
        fully_shard(module, mesh=mesh)
    optimizer = AdamW(
        model.named_parameters(),
        lr=sb.schedules.cosine(1e-2, args.steps, 1e-3),
        max_grad_norm=1.0,
        weights="master24",  # With int8 moments, that is 7 bytes a parameter.
        moments="int8",
        overrides={x: {"weight_decay": 0.0, "moments": "bfloat16"} for x in ("*bias", "*norm*")},
    )
    resume(model, optimizer, args.checkpoints)

    text = torch.tensor(list("\n".join(topics.values()).encode()), device=device)
    windows = text.unfold(0, LENGTH + 1, 1)
    for step in range(int(optimizer.applied) + 1, args.steps + 1):
        losses = torch.zeros(MICRO_BATCHES, device=device)
        for i in micro_batches(model, MICRO_BATCHES):
            batch = windows[torch.randint(len(windows), (4,))]
            loss = sb.cross_entropy(model(batch[:, :-1]), batch[:, 1:])
            if step == args.crash_in and i == MICRO_BATCHES - 1:
                os.kill(os.getpid(), signal.SIGKILL)
            loss.backward()
            losses[i] = loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        if step % args.save_every == 0:
            dcp.save(state_of(model, optimizer), checkpoint_id=args.checkpoints / f"{step:09}")
            dist.all_reduce(losses)  # Each has one term that is not zero, so no order matters.
            report(
                f"step {step}: loss {losses.mean():.3f}, gradient norm {optimizer.grad_norm:.3f}"
            )
    report(f"digest {sb.digest(to_functional(optimizer))}")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
parser.add_argument("--checkpoints", type=pathlib.Path, default="checkpoints", metavar="FOLDER")
parser.add_argument("--crash-in", type=int, metavar="STEP", help="kill one process in this step")
train(parser.parse_args())
dist.barrier()  # No process may leave while another still talks to it.
dist.destroy_process_group()

# A thread of torch's gloo backend may still be freeing a tensor, which aborts the process if Python
# is shutting down. So leave without the shutdown.
sys.stdout.flush()
sys.stderr.flush()
os._exit(0)
