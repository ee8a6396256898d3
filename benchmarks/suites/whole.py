"""The rules that see a whole tensor, and the average, on GPT-2's shapes."""

import math
from functools import partial

import optax
import torch
from harness import DEVICE, Race

import samebits.torch
from suites.adamw import BLOCK, GPT2, compiled, parameters
from suites.jax import runner

SIZE = sum(map(math.prod, GPT2))


class LAMB:
    """torch has none, so this is the paper's, for torch.compile to fuse."""

    def __init__(self, params):
        self.leaves = [(p, torch.zeros_like(p), torch.zeros_like(p)) for p in params]
        self.count = torch.zeros((), device=DEVICE)

    @torch.no_grad()
    def step(self):
        self.count += 1
        first, second = 1 - 0.9**self.count, 1 - 0.999**self.count
        for p, m, v in self.leaves:
            m.lerp_(p.grad, 0.1)
            v.lerp_(p.grad * p.grad, 0.001)
            update = m / first / ((v / second).sqrt() + 1e-6)
            p.sub_(1e-3 * p.norm() / update.norm() * update)


def weights():
    return parameters(GPT2, torch.float32)


def in_optax(opt):
    return {"optax, jit": runner(opt, "float32", False, GPT2)} if DEVICE == "cpu" else {}


def muon():
    """The twelve blocks are alike, and one can take torch minutes."""
    matrices = [shape for shape in BLOCK if len(shape) == 2]
    ours, theirs = (
        module.Muon(parameters(matrices, torch.float32)).step
        for module in (samebits.torch, torch.optim)
    )
    target = 0.9 if torch.cpu._is_avx512_bf16_supported() else 3.0
    work = "Muon float32, the matrices of a GPT-2 block"
    return Race(work, ours, {"torch.optim.Muon": theirs}, target, turns=3)


def adafactor():
    peers = {
        "torch": torch.optim.Adafactor(weights(), foreach=False).step,
        "torch foreach": torch.optim.Adafactor(weights(), foreach=True).step,
        "torch.compile": compiled(torch.optim.Adafactor(weights())),
        **in_optax(optax.adafactor(1e-2)),
    }
    ours = samebits.torch.Adafactor(weights()).step
    return Race("Adafactor float32, GPT-2", ours, peers, 1.5, turns=7)


def lamb():
    peers = {"torch.compile": compiled(LAMB(weights())), **in_optax(optax.lamb(1e-3))}
    return Race("LAMB float32, GPT-2", samebits.torch.LAMB(weights()).step, peers, 1.5, turns=7)


def average(dtype, target, bytes_each):
    """In bfloat16 ours has a remainder and reads the optimizer's, where torch's stands still."""
    model = torch.nn.ParameterList(parameters(GPT2, dtype))
    (opt := samebits.torch.SGD(model.parameters())).step()
    followed = [p.detach() for p in model]
    peer = partial(torch._foreach_lerp_, [p.clone() for p in followed], followed, 0.001)
    work = f"EMA {str(dtype).removeprefix('torch.')}, GPT-2"
    ours = samebits.torch.EMA(model, optimizer=opt).update
    return Race(work, ours, {"torch._foreach_lerp_": peer}, target, bytes_each * SIZE, turns=31)


def races():
    yield from (muon, adafactor, lamb)
    yield partial(average, torch.float32, 1.0, 12)
    yield partial(average, torch.bfloat16, None, 12)
