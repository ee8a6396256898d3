"""The sampler and the trainer agree to the bit, as on-policy reinforcement learning assumes.

`generate` decodes a padded batch one token at a time, with a cache. The trainer then runs one
forward pass over the result. With stock torch their log-probabilities differ, so the importance
ratio of a sample from the current policy is not 1.

    python examples/on_policy.py [MODEL] [--dtype bfloat16] [--stock]
"""

import argparse
import contextlib

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from samebits.torch import reproducible

PROMPTS = ["The best way to learn a language is", "Once upon a time", "Two plus two"]


def sample(model, batch, count):
    """The sequences, and the log-probability that the sampler gave to each new token."""
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    wanted = {"output_logits": True, "return_dict_in_generate": True}
    out = model.generate(**batch, **lengths, **wanted, do_sample=True, pad_token_id=0)
    return out.sequences, chosen(torch.stack(out.logits, 1), out.sequences[:, -count:])


def score(model, sequences, prompt_mask, count):
    """The same log-probabilities, from one pass that can be differentiated."""
    mask = torch.nn.functional.pad(prompt_mask, (0, count), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    logits = model(sequences, attention_mask=mask, position_ids=positions).logits
    return chosen(logits[:, -count - 1 : -1], sequences[:, -count:])


def chosen(logits, tokens):
    return logits.float().log_softmax(-1).gather(-1, tokens[..., None]).squeeze(-1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--stock", action="store_true", help="use torch's own kernels")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token

    with contextlib.nullcontext() if args.stock else reproducible():
        torch.manual_seed(0)
        # It stays in eval mode: with dropout, the trainer would see another policy.
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
        for step in range(2):
            sequences, sampled = sample(model, batch, args.tokens)
            scored = score(model, sequences, batch["attention_mask"], args.tokens)
            rewards = torch.tensor([float(len(row.unique())) for row in sequences])
            ratios = (scored - sampled).exp()
            (-ratios * (rewards - rewards.mean())[:, None]).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            differing = int((scored != sampled).sum())
            print(f"Step {step}: {differing} of {scored.numel()} log-probabilities differ")


if __name__ == "__main__":
    main()
