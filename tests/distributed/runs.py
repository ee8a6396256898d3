"""Runs with `micro_batches`. A scene is "wrapper: run", and every wrapper must give one result."""

import contextlib
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import samebits as sb
from samebits.torch import AdamW, micro_batches, reproducible
from samebits.torch.batches import sums
from samebits.torch.sharding import whole

TOKENS = torch.randint(0, 23, (3, 7, 2, 6), generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(10, 2, 14, dropout=0.1, batch_first=True)
        self.experts = nn.ModuleList(nn.Linear(10, 10) for _ in range(3))
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, x):
        """A draw chooses one of the first two experts, or none."""
        x, choice = self.layer(x) * self.gain, int(torch.randint(3, ()))
        return x + self.experts[choice](x) if choice < 2 else x


class Transformer(nn.Module):
    """It has tied weights, a frozen one, and shards that are uneven or empty."""

    def __init__(self, call=lambda block, x: block(x)):
        super().__init__()
        self.words, self.head = nn.Embedding(23, 10), nn.Linear(10, 23)
        self.blocks, self.call = nn.ModuleList([Block(), Block()]), call
        self.head.weight = self.words.weight
        self.head.bias.requires_grad_(False)

    def forward(self, tokens):
        x = self.words(tokens[:, :-1])
        for block in self.blocks:
            x = self.call(block, x)
        return nn.functional.cross_entropy(self.head(x).float().mT, tokens[:, 1:])


def sharded(model, shape=None, **options):
    shape = shape or [dist.get_world_size()]
    mesh = init_device_mesh("cpu", tuple(shape), mesh_dim_names=("copies", "rows")[-len(shape) :])
    for module in [*getattr(model, "blocks", ()), model]:
        fully_shard(module, mesh=mesh, **options)
    return model


def with_zeros(model):
    sharded(model, reshard_after_forward=False).set_reduce_scatter_unused_params(True)
    return model


WRAPPERS = {
    "plain": lambda model: model,
    "DDP": DistributedDataParallel,
    "DDP with options": lambda model: torch.compile(
        DistributedDataParallel(model, find_unused_parameters=True, gradient_as_bucket_view=True)
    ),
    "FSDP2": sharded,
    "FSDP2 with options": with_zeros,
    "FSDP2 but for some": lambda model: sharded(model, ignored_params={model.words.weight}),
    "HSDP": lambda model: sharded(model, [2, dist.get_world_size() // 2]),
}


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def digest(model):
    state = [whole(x) for x in model.state_dict().values()]
    return sb.digest([*state, torch.get_rng_state()])


@reproducible()
def train(wrap, make, *, dtype=torch.float32, count=6, clips=False, scaler=None, **options):
    torch.manual_seed(0)
    model = wrap(Transformer(**options).to(dtype))
    optimizer = make(model)
    torch.manual_seed(rank())
    for batches in TOKENS:
        for i in micro_batches(model, count):
            loss = model(batches[i])
            if scaler and batches[0].equal(TOKENS[1, 0]) and i == 4:
                loss = loss * torch.inf
            getattr(scaler or optimizer, "scale", lambda loss: loss)(loss).backward()
        if scaler:
            scaler.unscale_(optimizer)
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=clips == "foreach")
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        optimizer.zero_grad()
    assert not scaler or scaler.get_scale() == 2**15
    return digest(model)


def ours(**options):
    return lambda model: AdamW(model.named_parameters(), 0.01, **options)


def stock(name, ndim=(1, 2)):
    def make(model):
        return getattr(torch.optim, name)([x for x in model.parameters() if x.ndim in ndim], 0.01)

    return make


def only_matrices(wrap):
    def frozen(model):
        for x in model.parameters():
            x.requires_grad_(x.ndim == 2)
        return wrap(model)

    return train(frozen, stock("Muon", [2]))


@reproducible()
def normalised(wrap):
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.InstanceNorm2d(3, track_running_stats=True)
    model = wrap(nn.Sequential(*layers, nn.Flatten(), nn.Linear(12, 1)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        for _ in micro_batches(model, 6):
            model(torch.randn(4, 2, 3, 3)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return digest(model)


@reproducible()
def drawn_late(wrap):
    model = wrap(Transformer())
    torch.manual_seed(0)
    for weight in model.parameters():
        nn.init.trunc_normal_(weight, std=0.5, a=-1, b=1)
    return digest(model)


@reproducible()
def gradients(wrap, dtype, grad_dtype):
    """The model computes in bfloat16, and its gradients are rounded to that in the end."""
    torch.manual_seed(0)
    model = wrap(Transformer().bfloat16().to(dtype))
    for weight in model.parameters():
        weight.grad_dtype = grad_dtype
    for i in micro_batches(model, 6):
        model(TOKENS[0, i]).backward()
    found = [whole(x.grad) for x in model.parameters() if x.grad is not None]
    assert {x.dtype for x in found} == {grad_dtype}
    return sb.digest([x.bfloat16() for x in found])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.weight = nn.Embedding(23, 10), nn.Parameter(torch.randn(10, 10))

    def forward(self, tokens):
        """Autocast casts the weight for a product, and not for a sum."""
        x = self.words(tokens)
        for _ in range(3):
            x = x * self.weight.sum(0)
        x = (x @ self.weight).float().tanh()
        return x.square().mean()


@reproducible()
def in_one_autocast(wrap):
    torch.manual_seed(0)
    model = wrap(Recurrent())
    with torch.autocast("cpu"):
        for i in micro_batches(model, 6):
            model(TOKENS[0, i]).backward()
    return sb.digest([whole(x.grad) for x in model.parameters()])


@reproducible()
def with_stray_passes(wrap):
    """Forward passes with no backward leave the wrappers in the middle of an iteration."""
    torch.manual_seed(0)
    model = wrap(Transformer())
    optimizer = stock("SGD")(model)
    for batches in TOKENS:
        model(batches[6])
        for i in micro_batches(model, 6):
            model(batches[i]).backward()
            with torch.no_grad():
                model(batches[6])
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return digest(model)


@reproducible()
def with_the_first_buffers(wrap):
    torch.manual_seed(0)
    model = wrap(norm := nn.BatchNorm1d(2))
    norm.register_buffer("cache", torch.zeros(rank() + 1), persistent=False)
    norm.running_mean += rank()
    for _ in micro_batches(model, 6):
        model(torch.randn(4, 2)).square().mean().backward()
    return digest(model)


@reproducible()
def from_shards(wrap):
    torch.manual_seed(0)
    weight = wrap(nn.Linear(50, 7)).weight.detach()
    found = [
        torch.randn_like(weight),
        torch.bernoulli(weight.abs()),
        torch.normal(1.0, weight.abs()),
        *torch.native_dropout(weight, 0.5, True),
        torch.multinomial(weight.abs().T, 1).squeeze(1),
        torch.rand(weight.shape, out=torch.empty_like(weight)),
        torch.empty_like(weight).uniform_(2, 3),
        torch.ops.aten.rrelu_with_noise(weight, noise := torch.zeros_like(weight), training=True),
        noise,
        weight,
    ]
    return sb.digest(list(map(whole, found)))


class Crossed(nn.Module):
    """One tensor feeds each sharded module twice, as an encoder's output does."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(23, 10)
        self.blocks = nn.ModuleList(nn.MultiheadAttention(10, 2) for _ in range(3))

    def forward(self, tokens):
        x = memory = self.words(tokens)
        for block in self.blocks:
            x = x + block(x, memory, memory + 1)[0]
        return x.square().mean()


@reproducible()
def crossed(wrap):
    torch.manual_seed(0)
    model = wrap(Crossed())
    for i in micro_batches(model, 6):
        model(TOKENS[0, i]).backward()
    return sb.digest([whole(x.grad) for x in model.parameters()])


@reproducible()
def adversaries(wrap):
    torch.manual_seed(0)
    both = nn.ModuleList(wrap(nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3))) for _ in range(2))
    for sign, trained in zip([1, -1], both, strict=True):
        for _ in micro_batches(both, 6):
            (sign * both[1](both[0](torch.randn(4, 3))).square().mean()).backward()
        torch.optim.SGD(trained.parameters(), 0.1).step()
        both.zero_grad()
    return digest(both)


def in_small_buckets(wrap):
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, sums, "BUCKET", sums.BUCKET)
        sums.BUCKET = 1000
        return RUNS["float32"](wrap)


RUNS = {
    "float32": lambda wrap: train(wrap, ours(max_grad_norm=0.1)),
    "bfloat16": lambda wrap: train(wrap, ours(weights="stochastic"), dtype=torch.bfloat16),
    "float16": lambda wrap: train(
        wrap, ours(weights="master", loss_scale=sb.LossScale(2.0**17)), dtype=torch.float16
    ),
    "autocast": lambda wrap: torch.autocast("cpu")(train)(wrap, ours()),
    "one autocast": in_one_autocast,
    "stray passes": with_stray_passes,
    "first buffers": with_the_first_buffers,
    "from shards": from_shards,
    "crossed": crossed,
    "GAN": adversaries,
    "four": lambda wrap: train(wrap, ours(), count=4),
    "one": lambda wrap: train(wrap, ours(), count=1),
    "small buckets": in_small_buckets,
    "checkpoints": lambda wrap: train(
        wrap, ours(max_grad_norm=0.1), call=functools.partial(checkpoint, use_reentrant=False)
    ),
    "torch's AdamW": lambda wrap: train(wrap, stock("AdamW"), clips=True),
    "GradScaler": lambda wrap: train(
        wrap, stock("SGD"), clips="foreach", scaler=torch.amp.GradScaler("cpu")
    ),
    "torch's Adafactor": lambda wrap: train(wrap, stock("Adafactor")),
    "torch's Muon": only_matrices,
    "norms": normalised,
    "drawn late": drawn_late,
    "narrow": lambda wrap: gradients(wrap, torch.bfloat16, torch.bfloat16),
    "wide gradients": lambda wrap: gradients(wrap, torch.bfloat16, torch.float32),
    "gathered in bfloat16": lambda wrap: gradients(
        functools.partial(wrap, mp_policy=MixedPrecisionPolicy(torch.bfloat16)),
        torch.float32,
        torch.float32,
    ),
}


@reproducible()
def without_micro_batches():
    """Stock DDP, with the same six micro-batches and no random draws."""
    torch.manual_seed(0)
    world = dist.get_world_size()
    model = DistributedDataParallel(nn.Sequential(nn.Embedding(23, 10), nn.Linear(10, 1)))
    for i in range(rank(), 6, world):
        with model.no_sync() if i + world < 6 else contextlib.nullcontext():
            (model(TOKENS[0, i]).square().mean() * world / 6).backward()
    return sb.digest([x.grad for x in model.parameters()])


def play(scene, folder=None):
    if scene == "stock DDP":
        return without_micro_batches()
    wrapper, run = scene.split(": ")
    return RUNS[run](WRAPPERS[wrapper])
