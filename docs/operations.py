"""Prints the list of operations from the tables of both `reproducible`s.

python docs/operations.py > docs/operations.md
"""

import textwrap

from samebits.jax import expansion
from samebits.jax import tables as jax
from samebits.torch.scope import routes, tables  # noqa: F401  (The first fills the second.)

INTRODUCTION = """\
# Operations under `reproducible`

`docs/operations.py` writes this page from the tables in the source."""
TORCH = """\
## PyTorch

These are the operations that [the scope](reproducible.md) takes, by the names that torch's
dispatcher has for them.

A name stands for its in-place, `out=` and `_foreach_` forms too. Views need no entry, and neither
does what torch defines by other operations, such as `einsum`, `kl_div` or `instance_norm`. Any
other operation on floats is refused. On integers, it is let through."""
JAX = """\
## JAX

These are the primitives that [`samebits.jax.reproducible`](reproducible_jax.md) takes, by the names
that `jax.make_jaxpr` shows. Any other is refused."""
COMPUTED = {*jax.POINTWISE, *jax.REDUCTIONS, *jax.COMPOSED}
LET_THROUGH = (jax.MOVES | jax.EXACT) - set(jax.POINTWISE)
SECTIONS = {
    TORCH: {
        "Let through": (
            "These only move or compare numbers, or have a result that needs no rounding.",
            tables.EXACT,
        ),
        "Computed by samebits": (
            "Where the arguments make torch's kernel exact, as in a sum of two tensors, that runs.",
            {*tables.KERNELS, *tables.COMPOSED, *tables.LAYERS},
        ),
        "Taken apart by torch": (
            "Torch's own definitions reduce these to the operations above.",
            tables.MADE_OF_OTHERS | tables.DECOMPOSED,
        ),
        "Refused even on integers": ("They break ties or overflow by device.", tables.NEVER_EXACT),
    },
    JAX: {
        "Left to XLA": ("These only move numbers, or need no rounding.", LET_THROUGH),
        "On integers only": ("These are left to XLA too.", jax.INTEGER),
        "Replaced": ("On integers, XLA's own mostly runs.", COMPUTED - LET_THROUGH - {"cond"}),
        "Entered": (
            "What these call is treated in the same way.",
            {*expansion.CALLS, *expansion.BODIES, *jax.WRITTEN_IN_JAX, "shard_map"},
        ),
    },
}

print(INTRODUCTION)
for heading, sections in SECTIONS.items():
    print(f"\n{heading}")
    for title, (sentence, names) in sections.items():
        listed = ", ".join(f"`{name}`" for name in sorted(names, key=lambda x: (x.strip("_"), x)))
        listed = textwrap.fill(listed, 100, break_on_hyphens=False)
        print(f"\n### {title}\n\n{sentence}\n\n{listed}")
