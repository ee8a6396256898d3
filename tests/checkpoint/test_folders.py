"""Models go to and from Hugging Face's libraries."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import samebits as sb
from samebits.cli import app

from support import assert_same_bits

INDEX, SHARD = "model.safetensors.index.json", "model-0000{}-of-00002.safetensors".format


def gpt2(seed):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 8, "n_positions": 4, "vocab_size": 16}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def diff(*arguments):
    result = CliRunner().invoke(app, ["diff", *map(str, arguments)])
    return result.exit_code, result.output


def test_their_loaders_read_our_file(tmp_path):
    from accelerate import load_checkpoint_in_model

    model, other = gpt2(0), gpt2(1)
    sb.save(tmp_path / "model.safetensors", model.state_dict())
    model.config.save_pretrained(tmp_path)
    load_checkpoint_in_model(other, str(tmp_path / "model.safetensors"))
    for loaded in other, type(model).from_pretrained(tmp_path):
        assert_same_bits(loaded.state_dict(), model.state_dict())


def test_we_read_their_folders(tmp_path):
    model, like = gpt2(0), dict(gpt2(1).named_parameters())
    model.save_pretrained(tmp_path / "whole")
    model.save_pretrained(tmp_path / "sharded", max_shard_size="2KB")
    model.save_pretrained(tmp_path / "variant", max_shard_size="2KB", variant="ema")
    for name in "whole", "sharded", "variant", f"sharded/{INDEX}":
        assert sb.digest(sb.load(tmp_path / name, like)) == sb.digest(
            dict(model.named_parameters())
        )
        assert diff(tmp_path / name, tmp_path / "whole") == (0, "The same: 16 tensors\n")
    with pytest.raises(ValueError, match=r"lacks 'lm_head.weight'.* tied"):
        sb.load(tmp_path / "sharded", model.state_dict())
    model.bfloat16().save_pretrained(tmp_path / "half", max_shard_size="1KB")
    paths = tmp_path / "half", tmp_path / "sharded"
    assert (diff(*paths)[0], diff(*paths, "--across-dtypes")[0]) == (1, 0)


def write_index(folder, encoding="utf-8", **changes):
    places = {"a": SHARD(1), "b": SHARD(2)} | changes
    (folder / INDEX).write_text(json.dumps({"weight_map": places}), encoding)


@pytest.fixture
def folder(tmp_path):
    sb.save(tmp_path / SHARD(1), {"a": 1})
    sb.save(tmp_path / SHARD(2), {"b": 2})
    write_index(tmp_path)
    return tmp_path


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_and_a_folder_that_people_have_handled(folder, encoding):
    (folder / SHARD(2)).rename(folder / "blob")
    (folder / "rest.safetensors").symlink_to("blob")
    (folder / "._model.safetensors").write_bytes(b"macOS was here")
    write_index(folder, encoding, b="rest.safetensors")
    assert sb.load(folder) == {"a": 1, "b": 2}
    assert diff(folder / INDEX, folder)[0] == 0


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: (x / SHARD(2)).unlink(), "names a shard that is missing"),
        (lambda x: (x / INDEX).unlink(), "shards such as model-00001.*no index"),
        (lambda x: sb.save(x / "model.safetensors", 1), f"models: model.safetensors, {INDEX}"),
        (lambda x: sb.save(x / SHARD(2), {"a": 1, "b": 2}), "whether that shard holds 'a'"),
        (lambda x: write_index(x, c=SHARD(1)), "whether that shard holds 'c'"),
        (lambda x: write_index(x, a=f"../{x.name}/{SHARD(1)}"), "in the index's own folder"),
        (lambda x: write_index(x, a=str(x / SHARD(1))), "in the index's own folder"),
        (lambda x: write_index(x, a=1), "puts 'a' in 1"),
        (lambda x: (x / INDEX).write_text('{"weight_map": {"a'), "is not valid JSON"),
        (lambda x: (x / INDEX).write_text('{"n_layer": 1}'), "has no weight_map"),
        (lambda x: (x / SHARD(2)).write_bytes(b""), "00002.safetensors is truncated"),
    ],
)
def test_a_folder_that_is_not_one_whole_model(folder, spoil, message):
    spoil(folder)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        sb.load(folder)
    assert diff(folder, folder)[0] == 2
    assert sb.load(folder / SHARD(1)) == {"a": 1}


def test_other_files_may_be_named_as_json(tmp_path):
    sb.save(path := tmp_path / "run.json", np.ones(1))
    assert sb.load(path) == {"0": 1}
    shutil.copy(Path(__file__).parents[1] / "scope" / "record_1.jsonl", path)
    assert "operations" in diff(path, path)[1]
    assert "Leave out --across-dtypes" in diff(path, path, "--across-dtypes")[1]
