"""The errors of products and of attention against float64, beside torch's.

An error is the norm of the difference over the norm of the exact result, for the same inputs.
"""

from functools import partial

import torch
from torch.nn import functional

import samebits as sb


def errors(ours, theirs, shapes, dtype):
    """For both, that of the result and the largest of those of the gradients."""
    torch.manual_seed(0)
    arrays = [torch.randn(shape).to(dtype) for shape in shapes]
    grad = torch.randn_like(ours(*arrays))

    def results(f, dtype):
        y, pullback = torch.func.vjp(f, *(x.to(dtype) for x in arrays))
        return y, *pullback(grad.to(dtype))

    exact = results(theirs, torch.float64)
    for f in (ours, theirs):
        pairs = zip(results(f, dtype), exact, strict=True)
        result, *gradients = (float((x - wanted).norm() / wanted.norm()) for x, wanted in pairs)
        yield result, max(gradients)


def main():
    print("| Work | Dtype | Result: ours | torch | Gradients: ours | torch |")
    print("|---" * 6 + "|")
    causal = (
        partial(sb.attention, causal=True),
        partial(functional.scaled_dot_product_attention, is_causal=True),
    )
    work = {
        f"matmul, {k:,} terms": (sb.matmul, torch.matmul, [(64, k), (k, 64)])
        for k in (768, 4096, 65_536, 1 << 18)
    }
    work |= {f"Causal attention, length {n:,}": (*causal, [(1, 2, n, 64)] * 3) for n in (128, 4096)}
    for dtype in (torch.float32, torch.bfloat16):
        for name, case in work.items():
            cells = [f"{x:.1e}" for pair in zip(*errors(*case, dtype), strict=True) for x in pair]
            print(
                f"| {name} | {str(dtype).removeprefix('torch.')} | {' | '.join(cells)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
