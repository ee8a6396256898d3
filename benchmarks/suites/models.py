"""Whole models under `reproducible`, against the same code with stock torch."""

import contextlib
import copy
from functools import partial

import torch
import transformers as hf
from harness import DEVICE, Race

from samebits.torch import reproducible

DISTILGPT2, SMOLLM2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"


def in_scope(function, is_ours):
    def call():
        with reproducible() if is_ours else contextlib.nullcontext():
            function()

    return call


def step_of(model, **batch):
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5)

    def step():
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def language(dtype):
    model = hf.AutoModelForCausalLM.from_pretrained(DISTILGPT2, dtype=dtype).to(DEVICE)
    ids = torch.arange(4 * 128, device=DEVICE).view(4, 128) * 97
    return model, {"input_ids": ids, "labels": ids}


def vision(dtype):
    config = hf.ResNetConfig(layer_type="basic", hidden_sizes=[64, 128, 256, 512], depths=[2] * 4)
    config.num_labels = 1000
    pixels = torch.randn(16, 3, 224, 224, dtype=dtype, device=DEVICE)
    batch = {"pixel_values": pixels, "labels": torch.arange(16, device=DEVICE)}
    return hf.ResNetForImageClassification(config).to(DEVICE, dtype), batch


def race(work, make, target, turns):
    ours, theirs = (in_scope(make(), is_ours) for is_ours in (True, False))
    return Race(work, ours, {"torch": theirs}, target, turns=turns, can_be_captured=False)


def training(work, make, dtype, target):
    model, batch = make(dtype)
    return race(work, lambda: step_of(copy.deepcopy(model), **batch), target, 5)


def decoding(name):
    """Every call has prompts of one length, so each length of the cache has been seen before."""
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    ids = torch.arange(16, device=DEVICE)[None] + 300
    lengths = {"min_new_tokens": 32, "max_new_tokens": 32}
    generate = partial(model.generate, ids, attention_mask=torch.ones_like(ids), **lengths)
    work = f"{name.partition('/')[2]}, decoding 32 tokens after 16"
    return race(work, lambda: partial(generate, do_sample=False, pad_token_id=0), 0.6, 5)


def races():
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    has_bf16 = torch.cpu._is_avx512_bf16_supported()
    work = "distilgpt2, a step on 4x128 tokens"
    yield partial(training, f"{work}, float32", language, torch.float32, 0.8)
    yield partial(training, f"{work}, bfloat16", language, torch.bfloat16, 0.7 if has_bf16 else 3)
    yield partial(training, "ResNet-18, a step on 16x224x224", vision, torch.float32, 0.6)
    yield from (partial(decoding, name) for name in (DISTILGPT2, SMOLLM2))
