"""`micro_batches` in real processes: one result for any number of them, and no hang."""

import functools
import re

import pytest
from distributed import failures, runs
from distributed.launch import launch

BOTH, MAIN = ["DDP", "FSDP2"], ["float32", "bfloat16"]
OTHERS = ["float16", "torch's AdamW", "GradScaler", "torch's Adafactor", "torch's Muon", "norms"]


def scenes(wrappers, names):
    return [f"{wrapper}: {name}" for wrapper in wrappers for name in names]


QUICK = {
    2: [
        *scenes(BOTH, ["bfloat16"]),
        *scenes(["DDP with options", "HSDP"], ["float32"]),
        *scenes(["FSDP2"], ["float16", "torch's AdamW", "norms", "checkpoints", "wide gradients"]),
    ],
    3: [
        *scenes(BOTH, [*MAIN, "small buckets", "stray passes"]),
        *scenes(
            ["DDP"], ["four", "one", "norms", "autocast", "one autocast", "first buffers", "GAN"]
        ),
        *scenes(["FSDP2 with options", "FSDP2 but for some"], ["float32"]),
        *scenes(["FSDP2"], ["GAN", "drawn late", "from shards", "gathered in bfloat16"]),
    ],
}
MORE = {
    1: scenes(BOTH, [*MAIN, "norms"]),
    2: scenes(BOTH, ["float32", *OTHERS]),
    3: scenes(["FSDP2"], OTHERS),
    4: scenes(["HSDP", *BOTH], ["four"]),
    6: [*scenes(["HSDP", *BOTH], MAIN), "HSDP: norms"],
}
LIKE = {"small buckets": "float32", "checkpoints": "float32", "gathered in bfloat16": "narrow"}


@functools.cache
def alone(name):
    return runs.play(f"plain: {name}")


def require_one_result(found):
    for world, ranks in found.items():
        for scene in ranks[0].keys() - {"stock DDP"}:
            name = scene.split(": ")[1]
            expected = alone(LIKE.get(name, name))
            assert [rank[scene] for rank in ranks] == [expected] * world, (world, scene)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    with_stock = {world: [*own, "stock DDP"] for world, own in QUICK.items()}
    return launch(runs.__file__, with_stock, tmp_path_factory.mktemp("runs"))


def test_two_and_three_processes_have_the_bits_of_one(results):
    require_one_result(results)


def test_stock_ddp_does_not(results):
    assert results[2][0]["stock DDP"] != results[3][0]["stock DDP"]


@pytest.mark.full
def test_more_ways_and_up_to_six_processes(tmp_path):
    require_one_result(launch(runs.__file__, MORE, tmp_path))


@pytest.mark.full
def test_fsdp2_agrees_with_itself_where_one_tensor_feeds_several_modules(tmp_path):
    found = launch(runs.__file__, {n: ["FSDP2: crossed"] for n in (1, 2, 3)}, tmp_path)
    assert len({rank["FSDP2: crossed"] for ranks in found.values() for rank in ranks}) == 1


def test_released_digests():
    assert [alone(name)[:12] for name in MAIN] == ["aefe4f6a944a", "72dc1493f1cd"]


LEFT = "Rank 2 has left the loop"
IN_ONE = {
    "break": (LEFT, "^$"),
    "in forward": (LEFT, "Out of memory"),
    "in backward": (LEFT, "Out of memory"),
    "buffer": ("seen' changed in a micro-batch",) * 2,
    "counts": ("Rank 0 begins 6 micro-batches.*\n  Rank 2 begins 12",) * 2,
    "parameters": ("with 7 parameters.*\n.*with 8 parameters",) * 2,
    "eval": (r"Rank 0 .* [67] modules in training mode.\n  Rank 2 .* 0 modules",) * 2,
    "no backward": (LEFT, "Micro-batch 5 gave no gradient"),
    "weights": ("layers.0.weight' changed in a micro-batch",) * 2,
    "teacher": ("called a FSDPChain that it was not given",) * 2,
    "old gradient": ("layers.0.weight' already has a gradient",) * 2,
}
"""What the others are told, and what the last process is."""
IN_ALL = {
    "DDP: ignored": "DDP ignores 'module.layers.2.bias'",
    "FSDP2: skip": "Rank 0 gathers the weights of 'layers.1'.\n  Rank 2 .* of 'layers.2'",
    "DDP: static graph": "With static_graph=True",
    "FSDP2: max_norm": "parameter 'weight' changed in a micro-batch",
    "FSDP2: caught": "cannot go on after this error: .* have parted",
    "FSDP2: kept": "An earlier loop over micro_batches is still open",
    "DDP: unwrapped": "called a DistributedDataParallel that it was not given",
    "FSDP2: uneven": "3 processes cannot share 5 micro-batches",
    "FSDP2: twice": "'layers.3.bias' got a second gradient",
    "FSDP2: penalty": "'layers.0.weight' got a gradient that micro_batches cannot add",
    "FSDP2: columns": r"'weight' is placed as \(Shard\(dim=1\)",
    "FSDP2: tensor parallel": "'weight' is a DTensor that fully_shard has not made",
    "FSDP2: two groups": "different groups of processes",
}
MESSAGES = {f"{wrapper}: {k}": (a, a, b) for wrapper in BOTH for k, (a, b) in IN_ONE.items()} | {
    scene: (x,) * 3 for scene, x in IN_ALL.items()
}


def test_every_rank_is_told_of_a_failure_and_can_go_on(tmp_path):
    ranks = launch(failures.__file__, {3: list(MESSAGES)}, tmp_path)[3]
    for scene, patterns in MESSAGES.items():
        for rank, pattern in zip(ranks, patterns, strict=True):
            assert re.search(pattern, rank[scene]), (scene, rank[scene])
