"""The scenes of test_distributed.py."""

import datetime
import functools
import threading
import time
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import samebits as sb
import samebits.torch
from samebits.torch import owners
from samebits.torch.sharding import whole

# Uneven shards, odd offsets, empty shards, and a tensor that stays plain.
SHAPES = {"a": (5, 3), "b": (1,), "c": (7, 64), "d": (192,), "e": (2, 2), "plain": ()}
OPTIONS = {
    "lr": sb.schedules.linear(0.1, 12, 0.01),
    "weights": "master24",
    "moments": "bfloat16",
    "overrides": {"[cd]": {"moments": "int8"}},
    "max_grad_norm": 1.0,
    "loss_scale": sb.LossScale(8.0, growth_interval=2),
    "accumulate": 2,
}
SCENES = {
    1: ["rows"],
    2: ["rows", "hybrid", "save", "ddp", "fsdp", "refusals", "scope", "save whole", "average"],
    3: ["rows", "moved", "resume", "scope", "whole", "resume whole"],
}
"""For each number of processes. A process joins, in turn, each group that has its rank."""


def tensors(seed):
    generator = torch.Generator().manual_seed(seed)
    found = {k: torch.randn(shape, generator=generator).bfloat16() for k, shape in SHAPES.items()}
    if seed in (7, 8):  # So large that the norm takes a second pass.
        found["c"][-1] *= 1000
    if seed == 3:
        found["a"][-1, -1] = torch.inf  # Only the last process sees it.
    return found


def placed(tree, mesh, placements):
    """`e` is replicated."""
    if mesh is None:
        return tree
    how = dict.fromkeys(tree, placements) | {"e": [Replicate()] * mesh.ndim}
    return {
        k: distribute_tensor(x, mesh, how[k], src_data_rank=None) if x.ndim else x
        for k, x in tree.items()
    }


def digest(opt):
    return sb.digest(samebits.torch.to_functional(opt))


RULES = {
    "AdamW": samebits.torch.AdamW,
    "Adafactor": samebits.torch.Adafactor,
    "LAMB": samebits.torch.LAMB,
    "Muon": functools.partial(samebits.torch.Muon, algorithm="auto", ns_steps=2),
}


def given_gradients(
    steps=range(1, 13), mesh=None, placements=(), resume=None, save=None, rule="AdamW"
):
    model = torch.nn.ParameterDict(placed(tensors(0), mesh, placements))
    opt = RULES[rule](model.named_parameters(), **OPTIONS)
    if resume:
        weights, state = get_state_dict(model, opt)
        dcp.load({"weights": weights, "state": state}, checkpoint_id=resume)
        set_state_dict(model, opt, model_state_dict=weights, optim_state_dict=state)
    elif mesh is not None:
        get_state_dict(model, opt)  # Saving a fresh optimizer must not count as a step.
    for step in steps:
        for name, grad in placed(tensors(step), mesh, placements).items():
            model[name].grad = grad
        opt.step()
        opt.zero_grad()
    if save:
        dcp.save(
            dict(zip(["weights", "state"], get_state_dict(model, opt), strict=True)),
            checkpoint_id=save,
        )
    return opt


def moved(opt):
    """Everything that goes into or out of a storage."""
    params, state = samebits.torch.to_functional(opt)
    opt.convert(weights="stochastic")
    first = digest(opt)
    opt.convert(weights="master24")
    opt.load_master_params([x * 1.001 for x in opt.master_params()])
    second = digest(opt)
    samebits.torch.from_functional(opt, params, state)
    return [first, second, digest(opt)]


def network(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 1)).bfloat16()


def fit(model, seed=0, wrap=lambda step: step, **options):
    opt = samebits.torch.AdamW(model.named_parameters(), 0.01, weights="stochastic", **options)
    step = wrap(opt.step)
    torch.manual_seed(seed)
    for _ in range(5):
        model(torch.randn(4, 3).bfloat16()).square().mean().backward()
        step()
        opt.zero_grad()
    return digest(opt)


def averaged(model, folder=None):
    """Muon and an average, which is evaluated in the middle of the run, and there passes a file."""
    opt = RULES["Muon"](model.named_parameters(), 0.01)
    make = functools.partial(samebits.torch.EMA, model, 0.5, optimizer=opt, weights="stochastic")
    ema, outputs = make(), []
    torch.manual_seed(0)
    for step, x in enumerate(torch.randn(4, 4, 3).bfloat16()):
        model(x).square().mean().backward()
        opt.step()
        opt.zero_grad()
        ema.update()
        with torch.no_grad(), ema.swapped():
            outputs.append(model(x))
        if folder and step == 1:
            dcp.save({"ema": ema}, checkpoint_id=folder)
            dcp.load({"ema": (ema := make())}, checkpoint_id=folder)
    return [digest(opt), sb.digest([outputs, [*map(whole, ema.master_params().values())]])]


def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except (ValueError, RuntimeError) as error:
        return str(error)
    return None


def refusals(mesh):
    def step(weight, grad=None, rule=samebits.torch.Adam, **options):
        weight = torch.nn.Parameter(weight)
        weight.grad = weight.detach().clone() if grad is None else grad
        rule([("w", weight)], **options).step()

    rows = distribute_tensor(torch.ones(6, 4), mesh, [Shard(0)])
    ddp = torch.nn.parallel.DistributedDataParallel(network())
    return [
        error_of(step, distribute_tensor(torch.ones(6, 4), mesh, [Shard(1)])),
        error_of(step, rows, DTensor.from_local(torch.ones(6, 4), mesh, [Partial()])),
        error_of(step, rows, moments="int8"),
        error_of(fit, ddp, release_gradients=True),
        error_of(step, rows[:, 0], rule=samebits.torch.Muon),
    ]


def terms(rank):
    return torch.randn(600, generator=torch.Generator().manual_seed(rank))


def stock_fit(model, ranks):
    """With torch's optimizer. It adds up the gradients of the ranks' batches by itself."""
    opt = torch.optim.AdamW(model.parameters(), 0.01)
    for _ in range(3):
        losses = [model(terms(rank).view(-1, 3)).square().mean() for rank in ranks]
        if len(ranks) == 1:
            losses[0].backward()
        else:
            grads = [torch.autograd.grad(loss, list(model.parameters())) for loss in losses]
            for p, own in zip(model.parameters(), zip(*grads, strict=True), strict=True):
                p.grad = torch.stack(own).mean(0)
        opt.step()
        opt.zero_grad()
    return sb.digest([p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()])


@samebits.torch.reproducible()
def in_scope(rank, world, mesh):
    total, rooted, parts = terms(rank), terms(rank), torch.empty(3, 600 // world)
    dist.all_reduce(total, async_op=True).wait(datetime.timedelta(minutes=1))
    dist.reduce(rooted, 1)
    assert torch.equal(rooted, total if rank == 1 else terms(rank))
    dist.reduce_scatter_tensor(parts[0], terms(rank))
    dist.reduce_scatter(parts[1], list(terms(rank).chunk(world)))
    partial = DTensor.from_local(terms(rank), mesh, [Partial()])
    parts[2] = partial.redistribute(mesh, [Shard(0)]).to_local()
    assert (parts == total.chunk(world)[rank]).all()
    columns = torch.stack([terms(rank)] * 2, 1)
    dist.all_reduce(columns[:, 0])
    assert torch.equal(columns, torch.stack([total, terms(rank)], 1))
    dist.group.WORLD.allreduce_coalesced([tied := terms(rank), tied]).wait()
    assert torch.equal(tied, total)
    dist.all_reduce(flags := torch.tensor([1 << rank]), dist.ReduceOp.BOR)
    assert flags == 2**world - 1
    gather = functools.partial(dist.all_gather, list(torch.empty(world, 600)), total)
    for collective in gather, dist.barrier:
        time.sleep(0.2 * rank)  # A callback of the first rank would be left to gloo's thread.
        future = collective(async_op=True).get_future()
        assert future.then(lambda _: threading.get_ident()).wait() == threading.get_ident()
    ddp = torch.nn.parallel.DistributedDataParallel(network().float())
    models = ddp, fully_shard(network().float(), mesh=mesh)
    return [sb.digest(total), *(stock_fit(model, [rank]) for model in models)]


def play(scene, folder):
    rank, world = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh("cpu", (world,))
    rows = functools.partial(given_gradients, mesh=mesh, placements=[Shard(0)])

    def hybrid(shape):
        return digest(
            given_gradients(mesh=init_device_mesh("cpu", shape), placements=[Replicate(), Shard(0)])
        )

    def fsdp(**options):
        return fit(fully_shard(network(), mesh=mesh), **options)

    def in_rounds(rule):
        with mock.patch.object(owners, "_LEAST_ROUND", 1):
            return rows(rule=rule)

    known = {
        "whole": lambda: [digest(in_rounds("LAMB")), digest(rows(rule="Muon"))],
        "save whole": lambda: digest(rows(range(1, 6), save=folder / "whole", rule="Adafactor")),
        "resume whole": lambda: moved(
            rows(range(6, 13), resume=folder / "whole", rule="Adafactor")
        ),
        "average": lambda: averaged(fully_shard(network(), mesh=mesh), folder / "average"),
        "rows": lambda: digest(rows()),
        "hybrid": lambda: [hybrid((world, 1)), hybrid((1, world))],
        "moved": lambda: moved(rows()),
        "save": lambda: digest(rows(range(1, 6), save=folder / "saved")),
        "resume": lambda: digest(rows(range(6, 13), resume=folder / "saved")),
        "ddp": lambda: fit(torch.nn.parallel.DistributedDataParallel(network(rank)), seed=rank),
        "fsdp": lambda: [
            fsdp(max_grad_norm=0.1),
            fsdp(release_gradients=True),
            fsdp(wrap=functools.partial(torch.compile, backend="eager")),
        ],
        "refusals": lambda: refusals(mesh),
        "scope": lambda: in_scope(rank, world, mesh),
    }
    return known[scene]()
