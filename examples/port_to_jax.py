"""A small torch language model and its port to JAX give equal logits, bit for bit.

So a test of a port needs no tolerance, behind which a wrong epsilon or activation could hide.
Torch's norms, activations and attention are single operations, and JAX's are other programs for the
same maths. For those the port calls the functions of samebits that the torch scope calls.

    python examples/port_to_jax.py [--stock]
"""

import argparse

import jax
import numpy as np
import torch
from torch import nn

import samebits as sb
import samebits.jax
import samebits.torch

WORDS, LENGTH, WIDTH, HEADS = 100, 16, 64, 4


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, tokens):
        x = self.words(tokens) + self.places.weight
        qkv = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)
        x = x + mixed.transpose(1, 2).flatten(2)
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
        x = x + self.down(nn.functional.gelu(self.up(x)))
        return 30 * torch.tanh(x @ self.words.weight.T / 30)


def ported(weights, tokens):
    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    x = weights["words.weight"][tokens] + weights["places.weight"]
    qkv = linear("qkv", sb.layer_norm(x, weights["norm.weight"], weights["norm.bias"]))
    qkv = qkv.reshape(*tokens.shape, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
    x = x + sb.attention(*qkv, causal=True).swapaxes(1, 2).reshape(x.shape)
    x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    x = x + linear("down", sb.gelu(linear("up", x)))
    return 30 * jax.numpy.tanh(x @ weights["words.weight"].T / 30)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stock", action="store_true", help="leave out both `reproducible`s")
    stock = parser.parse_args().stock
    torch.manual_seed(0)
    model, tokens = Model(), torch.randint(WORDS, (8, LENGTH))
    weights = {name: x.numpy() for name, x in model.state_dict().items()}

    in_torch = model if stock else samebits.torch.reproducible()(model)
    in_jax = jax.jit(ported if stock else samebits.jax.reproducible(ported))
    expected, found = in_torch(tokens).detach().numpy(), in_jax(weights, tokens.numpy())
    print(f"{np.sum(found != expected)} of {found.size} logits differ")
    assert stock or sb.digest(found) == sb.digest(expected)


if __name__ == "__main__":
    main()
