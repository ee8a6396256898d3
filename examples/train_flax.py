"""Trains a small bfloat16 language model with Flax NNX. Run it again with more steps to resume.

pip install "samebits[jax]" flax
python examples/train_flax.py --steps 500 --checkpoint run.safetensors
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import samebits as sb
import samebits.optax

CONTEXT, BATCH = 8, 128

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=1000, help="the step at which to stop")
parser.add_argument("--width", type=int, default=256)
parser.add_argument("--checkpoint", type=Path, help="a file to resume from, and to save to")
args = parser.parse_args()


class NextByte(nnx.Module):
    def __init__(self, width, rngs):
        self.embed = nnx.Embed(256, 16, param_dtype=jnp.bfloat16, rngs=rngs)
        self.hidden = nnx.Linear(CONTEXT * 16, width, param_dtype=jnp.bfloat16, rngs=rngs)
        self.head = nnx.Linear(width, 256, param_dtype=jnp.bfloat16, rngs=rngs)

    def __call__(self, context):
        return self.head(nnx.gelu(self.hidden(self.embed(context).reshape(len(context), -1))))


@nnx.jit
def train_step(model, optimizer, rows):
    loss, grads = nnx.value_and_grad(lambda m: sb.cross_entropy(m(rows[:, :-1]), rows[:, -1]))(
        model
    )
    optimizer.update(model, grads)
    return loss


text = np.frombuffer("\n".join(topics.values()).encode(), np.uint8).astype(np.int32)
windows = np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1)

model = NextByte(args.width, nnx.Rngs(0))
schedule = sb.schedules.cosine(start_lr=1e-2, num_steps=1000, stop_lr=1e-4, warmup_steps=10)
optimizer = nnx.Optimizer(model, samebits.optax.adamw(schedule, max_grad_norm=1.0), wrt=nnx.Param)
run = nnx.Dict(model=model, optimizer=optimizer)
if args.checkpoint and args.checkpoint.exists():
    nnx.update(run, sb.load(args.checkpoint, like=nnx.state(run)))

for step in range(int(optimizer.step[...]) + 1, args.steps + 1):
    rows = windows[np.random.default_rng(step).integers(len(windows), size=BATCH)]
    loss = train_step(model, optimizer, jax.device_put(rows))
    if step % 100 == 0 or step == args.steps:
        print(f"Step {step}: loss {loss:.4f}")
        if args.checkpoint:
            sb.save(args.checkpoint, nnx.state(run))
print(f"Digest: {sb.digest(nnx.state(run))}")
