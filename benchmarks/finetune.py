"""Fine-tunes distilgpt2 with each recipe, on the same batches, and compares held-out losses.

python benchmarks/finetune.py                 # every recipe, then the table and the curves
python benchmarks/finetune.py master master24 # only these; earlier results are kept
"""

import argparse
import json
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import torch
from matplotlib import rc_context
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

import samebits as sb
import samebits.torch

ROOT = Path(__file__).parents[1]
MODEL = "distilbert/distilgpt2"
BATCH, LENGTH, HELD_OUT, EVALUATIONS = 2, 128, 16, 8
LR, MAX_GRAD_NORM = 5e-5, 1.0  # The defaults of Hugging Face's Trainer, as is no weight decay.

RECIPES = {
    "float32": ("torch, float32", torch.float32, None),
    "bfloat16": ("torch, bfloat16", torch.bfloat16, None),
    "master": ("samebits, master", torch.bfloat16, {}),
    "stochastic": (
        "samebits, stochastic",
        torch.bfloat16,
        {"weights": "stochastic", "moments": "bfloat16"},
    ),
    "master24": ("samebits, master24", torch.bfloat16, {"weights": "master24", "moments": "int8"}),
}
"""The label, the dtype of the model, and our options, or None for `torch.optim.AdamW`."""


def passages():
    """The reference manual that ships with Python, as shuffled rows of tokens."""
    # Its topics quote one another at length, which would leak into the held-out rows.
    paragraphs = dict.fromkeys(p for text in topics.values() for p in text.split("\n\n"))
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer("\n\n".join(paragraphs), verbose=False).input_ids)
    rows = tokens.unfold(0, LENGTH + 1, LENGTH + 1)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def prepare(recipe):
    _, dtype, options = RECIPES[recipe]
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()  # No dropout.
    wide = model.state_dict()
    model.to(dtype)
    shared = {"lr": LR, "weight_decay": 0.0}
    if options is None:
        return model, torch.optim.AdamW(model.parameters(), fused=True, **shared)
    optimizer = samebits.torch.AdamW(
        model.named_parameters(), max_grad_norm=MAX_GRAD_NORM, **shared, **options
    )
    optimizer.load_master_params(wide)
    return model, optimizer


@torch.no_grad()
def held_out_loss(model, rows):
    """The loss of the visible weights in float32 arithmetic, so that only the weights differ."""
    wide = {name: p.float() for name, p in model.named_parameters()}
    losses = []
    for batch in rows.split(4):
        logits = torch.func.functional_call(model, wide, batch[:, :-1]).logits
        losses.append(sb.cross_entropy(logits, batch[:, 1:]).item())
    return statistics.mean(losses)


def tensor_bytes(model, optimizer):
    held = [x for state in optimizer.state.values() for x in state.values()]
    return sum(x.nbytes for x in [*held, *(y for p in model.parameters() for y in (p, p.grad))])


def finetune(recipe, steps):
    rows = passages()
    held_out, batches = rows[:HELD_OUT], rows[HELD_OUT:].split(BATCH)
    model, optimizer = prepare(recipe)
    schedule = sb.schedules.linear(start_lr=LR, num_steps=steps, stop_lr=0.0)
    scheduler = samebits.torch.ScheduleLR(optimizer, schedule)
    curve = [(0, held_out_loss(model, held_out))]
    for step in range(1, steps + 1):
        batch = batches[(step - 1) % len(batches)]
        optimizer.zero_grad()
        sb.cross_entropy(model(batch[:, :-1]).logits, batch[:, 1:]).backward()
        if not isinstance(optimizer, samebits.torch.Optimizer):
            torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        scheduler.step()
        if step * EVALUATIONS % steps < EVALUATIONS:
            curve.append((step, held_out_loss(model, held_out)))
            print(f"{recipe}: step {step}, held-out loss {curve[-1][1]:.4f}", flush=True)
    return {
        "curve": curve,
        "bytes": tensor_bytes(model, optimizer),
        "parameters": model.num_parameters(),
    }


def report(results):
    print("| Recipe | Bytes a parameter | Memory | Held-out loss |")
    print("|---|--:|--:|--:|")
    for recipe, r in results.items():
        print(
            f"| {RECIPES[recipe][0]} | {r['bytes'] / r['parameters']:.2f} "
            f"| {r['bytes'] / 1e6:,.0f} MB | {r['curve'][-1][1]:.4f} |"
        )


def draw(results, path):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="Step", ylabel="Held-out loss (nats a token)")
    for recipe, r in results.items():
        style = {"color": "black", "linestyle": ":", "zorder": 3} if recipe == "float32" else {}
        label = f"{RECIPES[recipe][0]} ({r['bytes'] / r['parameters']:.0f} bytes)"
        axes.plot(*zip(*r["curve"], strict=True), label=label, **style)
    axes.legend()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "samebits"}):
        figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recipes", nargs="*", help=f"from {', '.join(RECIPES)}; by default all")
    parser.add_argument("--steps", type=int, default=160)
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "finetune")
    parser.add_argument("--plot", type=Path, default=ROOT / "docs" / "images" / "finetune.svg")
    args = parser.parse_args()
    if unknown := set(args.recipes) - set(RECIPES):
        parser.error(f"there is no recipe {min(unknown)}; choose from {', '.join(RECIPES)}")

    torch.set_num_threads(1)
    args.results.mkdir(parents=True, exist_ok=True)
    paths = {recipe: args.results / f"{recipe}-{args.steps}.json" for recipe in RECIPES}
    for recipe in args.recipes or RECIPES:
        paths[recipe].write_text(json.dumps(finetune(recipe, args.steps)))
    results = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    report(results)
    draw(results, args.plot)


if __name__ == "__main__":
    main()
