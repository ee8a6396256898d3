"""Prints what the AdamW kernels compile to on NVIDIA GPUs. It needs Triton, but no GPU.

Instructions are the machine code of the loop over aligned tiles, counted once each and divided by
the elements that a thread takes in one turn. The rare paths of division and root lie outside it.
"""

import torch

import samebits as sb
from samebits.targets.triton.assembly import CAPABILITIES, assemble, launches_of
from samebits.targets.triton.elementwise import TILE
from samebits.targets.triton.stages import WARP

CASES = [
    (torch.float32, "master", "float32"),
    (torch.bfloat16, "master", "float32"),
    (torch.bfloat16, "kahan", "bfloat16"),
    (torch.bfloat16, "stochastic", "bfloat16"),
    (torch.bfloat16, "master24", "int8"),
    (torch.float16, "master", "float32"),
]


def update_kernel(dtype, weights, moments):
    """The kernel that updates a list of tensors in place, and the bytes it moves an element."""
    params, grads = ([torch.zeros(TILE, dtype=dtype) for _ in range(2)] for _ in range(2))
    opt = sb.adamw(weights=weights, moments=moments)
    state = opt.init(params)
    kept = params[0].nbytes + sum(x[0].nbytes for x in state.buffers.values())
    source = launches_of(lambda: opt.step(params, grads, state, donate=True))[-1]
    return source, (2 * kept + grads[0].nbytes) / TILE


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    print(f"Instructions and registers are for {', '.join(f'sm_{x}' for x in CAPABILITIES)}.\n")
    row("Weights", "Moments", "Bytes moved", "Instructions", "Registers", "Bytes spilled")
    row(*["---"] * 6)
    for dtype, weights, moments in CASES:
        source, traffic = update_kernel(dtype, weights, moments)
        a_thread = TILE // (source.warps * WARP)
        assemblies = [assemble(source, capability) for capability in CAPABILITIES]
        row(
            str(dtype).removeprefix("torch.") + f", {weights}" * (dtype.itemsize == 2),
            moments,
            f"{traffic:.3g}",
            ", ".join(f"{len(x.vector_loop()) / a_thread:.0f}" for x in assemblies),
            ", ".join(str(x.registers) for x in assemblies),
            str(max(x.spilled for x in assemblies)),
        )


if __name__ == "__main__":
    main()
