"""Trains a byte-level model in bfloat16 under FSDP2, in 7 bytes a parameter.

torchrun --standalone --nproc-per-node=2 examples/train_fsdp2.py
"""

import argparse
import os
import sys
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import samebits as sb
import samebits.torch

CONTEXT = 8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=500)
parser.add_argument("--checkpoint", default="checkpoint", help="the folder to save to")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))

torch.manual_seed(0)
model = torch.nn.Sequential(
    torch.nn.Embedding(256, 32),
    torch.nn.Flatten(),
    torch.nn.Linear(32 * CONTEXT, 256),
    torch.nn.GELU(),
    torch.nn.Linear(256, 256),
).to(device, torch.bfloat16)
fully_shard(model, mesh=mesh)

optimizer = samebits.torch.AdamW(
    model.named_parameters(),
    lr=sb.schedules.cosine(3e-3, args.steps, 3e-4),
    max_grad_norm=1.0,  # Over all shards, to the same bits for any number of them.
    weights="master24",
    moments="int8",
    overrides={"*.bias": {"weight_decay": 0.0, "moments": "bfloat16"}},
)

text = torch.tensor(list("\n".join(topics.values()).encode()), device=device)
windows = text.unfold(0, CONTEXT + 1, 1)
torch.manual_seed(dist.get_rank())
for step in range(args.steps):
    batch = windows[torch.randint(len(windows), (64,))]
    loss = sb.cross_entropy(model(batch[:, :-1]), batch[:, -1])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0 and step % max(1, args.steps // 10) == 0:
        print(f"step {step}: loss {loss:.3f}, gradient norm {optimizer.grad_norm:.3f}")

weights, state = get_state_dict(model, optimizer)
dcp.save({"model": weights, "optimizer": state}, checkpoint_id=args.checkpoint)
dist.barrier()  # No process may leave while another still talks to it.
dist.destroy_process_group()

# A thread of torch's gloo backend may still be freeing a tensor, which aborts the process if Python
# is shutting down. So leave without the shutdown.
sys.stdout.flush()
sys.stderr.flush()
os._exit(0)
