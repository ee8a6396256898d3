"""Fine-tunes distilgpt2 in bfloat16 with Hugging Face's Trainer, losing no update to rounding.

pip install "samebits[torch]" transformers accelerate
python examples/finetune_trainer.py [TEXT_FILE]
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import samebits as sb
import samebits.torch

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text_file", nargs="?", type=Path, help="by default, Python's own manual")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--length", type=int, default=128, help="tokens in a row")
parser.add_argument("--output", default="build/finetuned")
args = parser.parse_args()

text = args.text_file.read_text("utf-8-sig") if args.text_file else "\n".join(topics.values())
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
if len(tokens) < 10 * args.length:
    parser.error(f"the text has {len(tokens)} tokens, and needs {10 * args.length} for ten rows")
rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, args.length, args.length)]
held_out = min(len(rows) // 10, 16)

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
optimizer = samebits.torch.AdamW(model.named_parameters(), lr=5e-5, max_grad_norm=1.0)
schedule = sb.schedules.cosine(start_lr=5e-5, num_steps=args.steps, stop_lr=5e-6)


def next_token_loss(outputs, labels, num_items_in_batch=None):
    """Shifts the labels rather than the logits, which are then read where they lie."""
    targets = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    return sb.cross_entropy(outputs.logits, targets, denominator=num_items_in_batch)


trainer = Trainer(
    model,
    TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=2,
        max_grad_norm=0.0,  # The optimizer clips, within its step.
        logging_steps=10,
        dataloader_pin_memory=torch.cuda.is_available(),
    ),
    train_dataset=rows[:-held_out],
    eval_dataset=rows[-held_out:],
    optimizers=(optimizer, samebits.torch.ScheduleLR(optimizer, schedule)),
    compute_loss_func=next_token_loss,
)
before = trainer.evaluate()["eval_loss"]
trainer.train()
print(f"Held-out loss: {before:.4f} before, {trainer.evaluate()['eval_loss']:.4f} after")
