"""The examples, at a tiny size."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch, capsys, tmp_path):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def losses(output):
    return map(float, re.search(r"loss: (\S+) before, (\S+) after", output).groups())


@pytest.fixture
def tiny(tmp_path):
    torch.manual_seed(0)
    vocabulary = {x: i for i, x in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
    GPT2Tokenizer(vocabulary, []).save_pretrained(tmp_path / "tiny")
    config = GPT2Config(
        vocab_size=257, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    GPT2LMHeadModel(config).save_pretrained(tmp_path / "tiny")


def test_on_policy(example, tiny):
    ours, stock = (example("on_policy.py", "tiny", "--tokens=8", *x) for x in ([], ["--stock"]))
    assert ours.count(": 0 of 24 log-probabilities differ") == 2
    assert ours != stock


def test_port_to_jax(example):
    assert example("port_to_jax.py") == "0 of 12800 logits differ\n"
    assert int(example("port_to_jax.py", "--stock").split()[0]) > 1000


def test_finetune_trainer(example, tiny, tmp_path):
    (tmp_path / "text").write_text("Größer als zuvor. " * 20, "utf-8")

    output = example("finetune_trainer.py", "text", "--model=tiny", "--steps=20", "--length=16")
    before, after = losses(output)
    assert after < before - 0.02
    tuned = AutoModelForCausalLM.from_pretrained(tmp_path / "build/finetuned/checkpoint-20")
    assert tuned.dtype == torch.bfloat16
    with pytest.raises(SystemExit, match="2"):
        example("finetune_trainer.py", "text", "--model=tiny")  # Too short for ten rows.


@pytest.mark.full
def test_finetune_trainer_on_distilgpt2_from_the_hub(example):
    before, after = losses(example("finetune_trainer.py", "--steps=10", "--length=32"))
    assert after < before - 0.05


@pytest.mark.full
def test_train_flax_learns_and_resumes(example):
    def train(steps, *more):
        return example("train_flax.py", "--width=16", "--steps", steps, *more)

    whole, half = train(40), train(20, "--checkpoint=run")
    assert float(re.search(r"Step 40: loss (\S+)", whole)[1]) < 4  # It starts at log(256), 5.5.
    assert train(40, "--checkpoint=run") == whole != half
    assert "Step" not in train(40, "--checkpoint=run")
