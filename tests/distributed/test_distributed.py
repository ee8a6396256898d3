"""Real processes, with gloo on loopback, give the bits of a single one."""

import re

import pytest
import torch
from distributed import worker
from distributed.launch import launch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

import samebits as sb
import samebits.torch
from samebits.torch.sharding import RowSplit


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """For each number of processes, what all of them agree on."""
    found = launch(worker.__file__, worker.SCENES, tmp_path_factory.mktemp("distributed"))
    for first, *others in found.values():
        for other in others:
            assert other | {"refusals": None} == first | {"refusals": None}
    return {world: ranks[0] for world, ranks in found.items()}


@pytest.fixture(scope="module")
def alone():
    opt = worker.given_gradients()
    assert (opt.applied, opt.skipped) == (5, 1)
    assert opt.grad_norm > 1
    return worker.digest(opt)


def test_one_two_and_three_processes_with_clipping_and_an_overflow(results, alone):
    assert [results[world]["rows"] for world in worker.SCENES] == [alone] * 3


def test_hybrid_sharding_counts_each_element_once(results, alone):
    assert results[2]["hybrid"] == [alone] * 2


def test_saved_on_two_and_resumed_on_three(results, alone):
    assert results[2]["save"] != alone
    assert results[3]["resume"] == alone


def test_masters_conversions_and_the_functional_state(results):
    assert results[3]["moved"] == worker.moved(worker.given_gradients())


def test_rules_that_see_a_whole_tensor(results):
    expected = [worker.digest(worker.given_gradients(rule=rule)) for rule in ("LAMB", "Muon")]
    assert results[3]["whole"] == expected


def test_factored_moments_are_resumed_and_converted_on_another_number_of_processes(results):
    assert results[3]["resume whole"] == worker.moved(worker.given_gradients(rule="Adafactor"))


def test_an_average_of_an_fsdp2_model(results):
    assert results[2]["average"] == worker.averaged(worker.network())


def test_ddp_replicas_stay_identical_on_different_data(results):
    """The fixture has compared the replicas."""
    assert results[2]["ddp"] != worker.fit(worker.network())


def test_fsdp2_on_the_same_batches(results):
    plain = worker.fit(worker.network())
    assert results[2]["fsdp"] == [worker.fit(worker.network(), max_grad_norm=0.1), plain, plain]


def test_what_is_not_supported_is_refused_by_name(results):
    patterns = [
        r"'w' is placed as \(Shard\(dim=1\),\)",
        r"'w' is placed as \(Partial",
        r"shards of 'w'.*overrides=\{'w': \{'moments': 'bfloat16'\}\}",
        "before its gradient is averaged",
        r"'w' has shape \(6,\)",
    ]
    for pattern, message in zip(patterns, results[2]["refusals"], strict=True):
        assert re.search(pattern, message), message


def test_fsdp1_is_refused():
    from torch.distributed.fsdp._common_utils import _set_fsdp_flattened

    weight = torch.ones(2)
    weight.grad = torch.ones(2)
    _set_fsdp_flattened(weight)
    with pytest.raises(ValueError, match="Use FSDP2"):
        samebits.torch.Adam([weight]).step()


@samebits.torch.reproducible()
def test_the_scope_adds_over_processes_in_the_order_of_their_ranks(results):
    for world in (2, 3):
        total = sb.sum(torch.stack([worker.terms(rank) for rank in range(world)]), 0)
        assert results[world]["scope"][0] == sb.digest(total)
    assert results[2]["scope"][1:] == [worker.stock_fit(worker.network().float(), range(2))] * 2


def test_a_shard_that_is_offloaded_stays_off_the_device_of_its_mesh():
    mesh = DeviceMesh("meta", [0], _init_backend=False, _rank=0)
    assert RowSplit(mesh, (Shard(0),)).spread(torch.ones(2), [2]).to_local().tolist() == [1, 1]
