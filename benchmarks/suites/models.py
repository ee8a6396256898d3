"""Whole models under `reproducible`, against the same code with stock torch."""

from functools import partial

import torch
import transformers as hf
from harness import DEVICE, Race

DISTILGPT2, SMOLLM2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"


def step_of(model, **batch):
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5, fused=True)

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


def training(make, dtype):
    model, batch = make(dtype)
    return step_of(model, **batch)


def decoding(name):
    """Every call has prompts of one length, so each length of the cache has been seen before."""
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    ids = torch.arange(16, device=DEVICE)[None] + 300
    options = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False, "pad_token_id": 0}
    return partial(model.generate, ids, attention_mask=torch.ones_like(ids), **options)


WORK = {
    "distilgpt2, a step on 4x128 tokens, float32": (1.0, training, language, torch.float32),
    "distilgpt2, a step on 4x128 tokens, bfloat16": (
        0.9 if torch.cpu._is_avx512_bf16_supported() else 10,
        training,
        language,
        torch.bfloat16,
    ),
    "ResNet-18, a step on 16x224x224": (0.9, training, vision, torch.float32),
    "distilgpt2, decoding 32 tokens after 16": (None, decoding, DISTILGPT2),
    "SmolLM2-135M, decoding 32 tokens after 16": (0.9, decoding, SMOLLM2),
}
"""For each, the aim, and what makes it from some arguments."""


def rival(work, is_ours):
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    _, make, *arguments = WORK[work]
    torch.manual_seed(0)
    function = make(*arguments)
    if not is_ours:
        return function
    from samebits.torch import reproducible  # Here, so that a stock process pays nothing for it.

    return reproducible()(function)


def race(work):
    peers = {"torch": rival(work, False)}
    return Race(work, rival(work, True), peers, WORK[work][0], turns=5, can_be_captured=False)


def races():
    return [partial(race, work) for work in WORK]
