"""samebits.torch.AdamW against torch's and torchao's."""

import random
from functools import partial

import torch
from harness import DEVICE, GRAPHS, Race

import samebits.torch

LARGE = [(1024, 1024)] * 32
TINY = [(256,)] * 1000
PARAMETERS = 32 * 2**20
EIGHT_BYTES = {"weights": "stochastic", "moments": "bfloat16"}
TEN_BYTES = {"weights": "kahan", "moments": "bfloat16"}
SEVEN_BYTES = {"weights": "master24", "moments": "int8"}
BLOCK = [(768, 2304), (2304,), (768, 768), (768, 3072), (3072,), (3072, 768), *[(768,)] * 6]
GPT2 = [(50257, 768), (1024, 768), *BLOCK * 12, (768,), (768,)]


def parameters(shapes, dtype):
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    params = [torch.nn.Parameter((0.02 * normal(shape)).to(DEVICE, dtype)) for shape in shapes]
    for p in params:
        p.grad = (0.01 * normal(p.shape)).to(DEVICE, dtype)
    return params


def fused(params):
    return torch.optim.AdamW(params, fused=True, capturable=GRAPHS)


def compiled(optimizer):
    torch.compiler.reset()
    return torch.compile(lambda: optimizer.step())


def against_torch(work, shapes, dtype, target, bytes_each=None, compiles=False, **options):
    """`bytes_each` is what a step reads and writes for a parameter."""
    ours = samebits.torch.AdamW(parameters(shapes, dtype), **options)
    peers = {"torch fused": fused(parameters(shapes, dtype)).step}
    if compiles:
        peers["torch.compile"] = compiled(torch.optim.AdamW(parameters(shapes, dtype)))
    size = sum(p.numel() for p in ours.param_groups[0]["params"])
    return Race(work, ours.step, peers, target, bytes_each and bytes_each * size)


def against_torchao():
    from torchao.optim import AdamW8bit

    ours = samebits.torch.AdamW(parameters(LARGE, torch.bfloat16), **SEVEN_BYTES)
    peer = AdamW8bit(parameters(LARGE, torch.bfloat16))
    peers = {"torchao AdamW8bit": peer.step}
    return Race("AdamW bf16, 7 bytes, 32M", ours.step, peers, 1.0, turns=3, can_be_captured=False)


def after_backward(dtype, **options):
    """Each step begins the moment a backward pass ends, while torch's threads still spin."""
    name = "float32" if dtype is torch.float32 else "bf16, 8 bytes"
    race = against_torch(
        f"AdamW {name}, 8M, right after backward", LARGE[:8], dtype, None, **options
    )
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8))).to(DEVICE, dtype)
    x = torch.ones(64, 1024, dtype=dtype, device=DEVICE)
    race.before, race.turns = lambda: model(x).sum().backward(), 41
    return race


def with_new_gradients():
    """As in training, every gradient lies at another address than it did in the last step."""
    rivals = [
        kind(parameters(TINY, torch.float32), fused=True)
        for kind in (samebits.torch.AdamW, torch.optim.AdamW)
    ]

    def move():
        for p in (p for rival in rivals for p in rival.param_groups[0]["params"]):
            p.grad = p.grad.clone()

    work = "AdamW float32, 1,000 tensors of 256, new gradients"
    return Race(work, rivals[0].step, {"torch fused": rivals[1].step}, 3.0, turns=41, before=move)


def with_missing_gradients(size, share):
    """As with experts or LayerDrop: each step leaves out other tensors than the last."""
    shapes = [(size,)] * 300
    rivals = [samebits.torch.AdamW(parameters(shapes, torch.float32))]
    rivals.append(torch.optim.AdamW(parameters(shapes, torch.float32), fused=True))
    pairs = [[(p, p.grad) for p in rival.param_groups[0]["params"]] for rival in rivals]
    rng = random.Random(0)

    def draw():
        missing = set(rng.sample(range(300), round(300 * share)))
        for i, (p, grad) in (item for own in pairs for item in enumerate(own)):
            p.grad = None if i in missing else grad

    for _ in range(8):  # The first few patterns are planned one by one.
        for rival in rivals:
            rival.step()
        draw()
    work = f"AdamW float32, 300 tensors of {size:,}, a new {share:.0%} without a gradient"
    return Race(work, rivals[0].step, {"torch fused": rivals[1].step}, 1.0, turns=101, before=draw)


def races():
    race, wide, half = partial(partial, against_torch), torch.float32, torch.bfloat16
    yield race("AdamW float32, 32M", LARGE, wide, 1.2, 28, compiles=True)
    yield race("AdamW bf16, 14 bytes, 32M", LARGE, half, None, 26)
    yield race("AdamW bf16, 10 bytes, 32M", LARGE, half, 1.1, 18, **TEN_BYTES)
    yield race("AdamW bf16, 8 bytes, 32M", LARGE, half, 1.6, 14, compiles=True, **EIGHT_BYTES)
    yield race("AdamW bf16, 7 bytes, 32M", LARGE, half, 0.8, 12.125, **SEVEN_BYTES)
    yield against_torchao
    yield race("AdamW float32, 1,000 tensors of 256", TINY, wide, 5.0)
    yield with_new_gradients
    for size, share in (256, 0.1), (256, 0.5), (16_384, 0.1):
        yield partial(with_missing_gradients, size, share)
    yield race("AdamW float32, GPT-2's shapes", GPT2, wide, None, 28)
    yield race("AdamW bf16, 8 bytes, GPT-2's shapes", GPT2, half, None, 14, **EIGHT_BYTES)
    yield partial(after_backward, wide)
    yield partial(after_backward, half, **EIGHT_BYTES)
