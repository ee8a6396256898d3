"""Tiny models of many kinds, unedited. As a script it trains them and prints their digests.

python models.py NAME:DTYPE ...
"""

import contextlib
import json
import sys

import torch
import transformers as hf
from torch import nn

import samebits as sb
from samebits.torch import reproducible

WORDS, BATCH, LENGTH = 96, 4, 24
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4}
TEXT = {"vocab_size": WORDS, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def tokens(length=LENGTH):
    return torch.randint(3, WORDS, (BATCH, length))


def text(model):
    ids, mask = tokens(), torch.arange(LENGTH) < torch.tensor([[24], [20], [9], [24]])
    return model(ids, attention_mask=mask.long(), labels=ids.masked_fill(~mask, -100)).loss


def images(model):
    pixels = torch.randn(BATCH, 3, 32, 32, dtype=model.dtype)
    return model(pixels, labels=torch.randint(2, (BATCH,))).loss


def speech(model):
    return model(torch.randn(BATCH, 16, 40, dtype=model.dtype), labels=tokens(12)).loss


def translation(model):
    x, y = torch.randn(2, BATCH, LENGTH, 64, dtype=next(model.parameters()).dtype)
    mask = model.generate_square_subsequent_mask(LENGTH, dtype=x.dtype)
    return nn.functional.mse_loss(model(x, y, tgt_mask=mask), y)


def sequence(model):
    x = torch.randn(LENGTH, BATCH, 64, dtype=next(model.parameters()).dtype)
    return nn.functional.smooth_l1_loss(model(x)[0], x)


def whisper(p):
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 96}
    both = {f"{side}_{k}": x for side in ("encoder", "decoder") for k, x in sizes.items()}
    lengths = {"num_mel_bins": 16, "max_source_positions": 20, "max_target_positions": 16}
    config = hf.WhisperConfig(
        d_model=64, dropout=p, decoder_start_token_id=1, **both, **lengths, **TEXT
    )
    return hf.WhisperForConditionalGeneration(config)


def gpt2(p):
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), p)
    return hf.GPT2LMHeadModel(
        hf.GPT2Config(n_embd=64, n_layer=1, n_head=4, n_positions=64, **rates, **TEXT)
    )


def llama(p):
    return hf.LlamaForCausalLM(
        hf.LlamaConfig(num_key_value_heads=2, attention_dropout=p, **SIZES, **TEXT)
    )


def qwen3_moe(p):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    config = hf.Qwen3MoeConfig(
        num_key_value_heads=2,
        attention_dropout=p,
        output_router_logits=True,
        **experts,
        **SIZES,
        **TEXT,
    )
    return hf.Qwen3MoeForCausalLM(config)


def encoder(p):
    return {"hidden_dropout_prob": p, "attention_probs_dropout_prob": p, **SIZES}


def t5(p):
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 1, "num_heads": 4}
    return hf.T5ForConditionalGeneration(
        hf.T5Config(dropout_rate=p, decoder_start_token_id=0, **sizes, **TEXT)
    )


def resnet(p):
    config = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic"
    )
    model = hf.ResNetForImageClassification(config)
    model.classifier.insert(1, nn.Dropout(p))
    return model


MODELS = {
    "gpt2": (gpt2, text),
    "llama": (llama, text),
    "qwen3_moe": (qwen3_moe, text),
    "bert": (lambda p: hf.BertForMaskedLM(hf.BertConfig(**encoder(p), **TEXT)), text),
    "t5": (t5, text),
    "vit": (
        lambda p: hf.ViTForImageClassification(
            hf.ViTConfig(image_size=32, patch_size=8, **encoder(p))
        ),
        images,
    ),
    "resnet": (resnet, images),
    "whisper": (whisper, speech),
    "transformer": (lambda p: nn.Transformer(64, 4, 1, 1, 96, p, batch_first=True), translation),
    "lstm": (lambda p: nn.LSTM(64, 32, 2, dropout=p, bidirectional=True), sequence),
}
"""For each name, what makes the model from a rate of dropout, and its loss on a new batch."""


def trained(case, stock=False):
    """The digest of a run, from the first draw to the last step."""
    name, dtype = case.split(":")
    make, loss_of = MODELS[name]
    with contextlib.nullcontext() if stock else reproducible():
        torch.manual_seed(0)
        model = make(0.1).to(getattr(torch, dtype))
        optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
        for _ in range(2):
            loss = loss_of(model)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
    assert all(x.isfinite().all() for x in [*losses, *model.parameters()])
    return sb.digest([dict(model.state_dict()), losses])


if __name__ == "__main__":
    print(json.dumps([{x: trained(x, stock) for x in sys.argv[1:]} for stock in (False, True)]))
