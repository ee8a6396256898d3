"""The held-out loss of the transformer of `samebits train` under Muon, in several storages."""

import statistics

import samebits as sb
from samebits.cli import text, training

STEPS, SEEDS = 1000, 3
OUTER = {name: {"algorithm": "adamw"} for name in ("tokens", "positions", "output")}


class Run(training.Run):
    """The hidden matrices take Muon's steps at the size of AdamW's, and so at its rate."""

    def _optimizer(self, compiled):
        options = super()._optimizer(compiled).arguments
        kept = {
            name: options[name] for name in ("lr", "weight_decay", "weights", "moments", "seed")
        }
        return sb.muon(**kept, adjust_lr_fn="match_rms_adamw", overrides=OUTER, compiled=compiled)


def main():
    print("| Recipe | Loss for each seed | Mean | Against float32 |\n" + "|---" * 4 + "|")
    means = {}
    with text.opening(None) as source:
        for recipe in ("float32", "master", "stochastic", "nearest"):
            runs = [Run(recipe, STEPS, seed) for seed in range(SEEDS)]
            losses = [training.train(run, source, lambda: None).loss for run in runs]
            means[recipe] = mean = statistics.mean(losses)
            each = ", ".join(f"{loss:.4f}" for loss in losses)
            print(f"| {recipe} | {each} | {mean:.4f} | {mean / means['float32'] - 1:+.2%} |")


if __name__ == "__main__":
    main()
