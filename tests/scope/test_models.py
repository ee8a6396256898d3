"""Whole models, unedited, under `reproducible`."""

import copy
import json
import os
import subprocess
import sys

import pytest
import torch
import transformers as hf

from samebits.torch import reproducible

from kernel_cache import PRELUDE
from scope import models
from support import assert_same_bits, in_turns, some, threads

TURNS = in_turns(models.MODELS, ["float32", "bfloat16"])
CASES = [":".join(*turn.values) for turn in TURNS]
CPUS = {
    "one thread": {"OMP_NUM_THREADS": "1"},
    "no vectors": {"ATEN_CPU_CAPABILITY": "default"},
    "compatible MKL": {"MKL_CBWR": "COMPATIBLE"},
}
CPUS["all at once"] = {k: x for settings in CPUS.values() for k, x in settings.items()}
GOLDEN = {
    "transformer:float32": "e5f64058ef037a47",
    "transformer:bfloat16": "b3ecfadfe2b1fb96",
    "lstm:float32": "10fd83834d2deeee",
}
"""With torch 2.13. These models do not depend on the version of transformers."""


@pytest.fixture(scope="module")
def digests():
    return {case: models.trained(case) for case in CASES}


@pytest.mark.parametrize("cpu", some(CPUS, ["all at once"]))
def test_one_digest_on_any_cpu_where_stock_torch_has_several(digests, cpu, full):
    """Without --full, each model has one of its dtypes."""
    cases = [case for case, turn in zip(CASES, TURNS, strict=True) if full or not turn.marks]
    script = f"{PRELUDE}; runpy.run_path({models.__file__!r}, run_name='__main__')"
    command = [sys.executable, "-c", script, *cases]
    ours, stock = json.loads(subprocess.check_output(command, env=os.environ | CPUS[cpu]))
    assert ours == {case: digests[case] for case in cases}
    assert len(set(digests.values())) == len(CASES)
    assert any(models.trained(case, stock=True) != stock[case] for case in cases)


def test_one_digest_on_three_threads(digests, monkeypatch):
    with threads(3, monkeypatch):
        assert {case: models.trained(case) for case in CASES} == digests


def test_released_digests(digests):
    assert {case: digests[case][:16] for case in GOLDEN} == GOLDEN


def loss_and_gradient(model, loss_of, monkeypatch):
    """On a batch that is the same in any dtype, and with or without the scope."""

    def randn(*shape, dtype):
        return (torch.randint(-64, 65, shape) / 32).to(dtype)

    monkeypatch.setattr(torch, "randn", randn)
    torch.manual_seed(1)
    loss = loss_of(model)
    loss.backward()
    grads = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return loss.detach().double(), torch.cat(grads).double()


@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradients_are_those_of_stock_torch(case, monkeypatch):
    name, dtype = case.split(":")
    make, loss_of = models.MODELS[name]
    torch.manual_seed(0)
    model = make(0.0).to(getattr(torch, dtype))
    exact = loss_and_gradient(copy.deepcopy(model).float(), loss_of, monkeypatch)
    stock = loss_and_gradient(copy.deepcopy(model), loss_of, monkeypatch)
    with reproducible():
        ours = loss_and_gradient(model, loss_of, monkeypatch)
    for a, b, c in zip(ours, stock, exact, strict=True):
        rounding = 5e-6 if dtype == "float32" else 2**-8
        assert (a - c).norm() <= 1.5 * (b - c).norm() + rounding * c.norm()


def language_model(case):
    name, dtype = case.split(":")
    if "/" in name:
        return hf.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    torch.manual_seed(0)
    model = models.MODELS[name][0](0.1).to(getattr(torch, dtype)).eval()
    model.config.output_router_logits = False
    return model


NAMES = "gpt2", "llama", "qwen3_moe", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"
each_language_model = pytest.mark.parametrize(
    "case",
    some(
        [f"{name}:{dtype}" for name in NAMES for dtype in ("float32", "bfloat16")],
        ["gpt2:float32", "llama:bfloat16", "qwen3_moe:float32"],
    ),
)


def padded(rows, side):
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    mask = (ids != 0).long()
    return {"input_ids": ids, "attention_mask": mask}, (mask.cumsum(1) - 1).clamp(min=0)


@each_language_model
def test_a_prompts_logits_are_the_same_alone_and_in_a_padded_batch(case):
    model, rows = language_model(case), [torch.arange(5, 5 + n) for n in (7, 19, 1, 12)]
    with reproducible(), torch.no_grad():
        alone = [model(row[None]).logits[0] for row in rows]
        for side in ("left", "right"):
            batch, positions = padded(rows, side)
            logits = model(**batch, position_ids=positions).logits
            assert_same_bits(logits[batch["attention_mask"].bool()], torch.cat(alone))


@each_language_model
def test_generate_gives_the_log_probabilities_of_a_training_pass(case):
    model, count = language_model(case), 6
    batch, _ = padded([torch.arange(5, 5 + n) for n in (7, 3)], "left")
    options = {"min_new_tokens": count, "max_new_tokens": count, "suppress_tokens": [0]}
    options |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    with reproducible():
        torch.manual_seed(0)
        out = model.generate(**batch, **options, do_sample=True, top_p=0.9)
        batch, positions = padded([row[row != 0] for row in out.sequences], "left")
        logits = model(**batch, position_ids=positions).logits[:, -count - 1 : -1]
        assert logits.requires_grad
        sampled = torch.stack([step.log_softmax(-1) for step in out.logits], 1)
        assert_same_bits(logits.float().log_softmax(-1), sampled)


@pytest.mark.parametrize("name", some(["bert", "sentence-transformers/all-MiniLM-L6-v2"], ["bert"]))
def test_a_sentences_embedding_does_not_depend_on_its_batch(name):
    is_real = "/" in name
    model = hf.AutoModel.from_pretrained(name) if is_real else models.MODELS[name][0](0).bert
    rows = [torch.arange(5, 5 + n) for n in (7, 40, 2, 23)]

    def embed(rows):
        batch, _ = padded(rows, "right")
        mask = batch["attention_mask"][..., None]
        mean = (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
        return torch.nn.functional.normalize(mean)

    with reproducible(), torch.inference_mode():
        assert_same_bits(embed(rows), torch.cat([embed([row]) for row in rows]))
