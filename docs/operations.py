"""Prints the list of operations from the scope's tables.

python docs/operations.py > docs/operations.md
"""

import textwrap

from samebits.torch.scope import routes, tables  # noqa: F401  (The first fills the second.)

INTRODUCTION = """\
# Operations in the scope

These are the operations that [`reproducible`](reproducible.md) takes, by the names that torch's
dispatcher has for them. `docs/operations.py` writes this page from the scope's tables.

A name stands for its in-place, `out=` and `_foreach_` forms too. Views need no entry, and neither
does what torch defines by other operations, such as `einsum`, `kl_div` or `instance_norm`. Any
other operation on floats is refused. On integers, it is let through."""
SECTIONS = {
    "Let through": (
        "These only move or compare numbers, or have a result that needs no rounding.",
        tables.EXACT,
    ),
    "Computed by samebits": (
        "Where the arguments make torch's kernel exact, as in the sum of two tensors, that runs.",
        {*tables.KERNELS, *tables.COMPOSED, *tables.LAYERS},
    ),
    "Taken apart by torch": (
        "Torch's own definitions reduce these to the operations above.",
        tables.MADE_OF_OTHERS | tables.DECOMPOSED,
    ),
    "Refused even on integers": ("They break ties or overflow by device.", tables.NEVER_EXACT),
}

print(INTRODUCTION)
for title, (sentence, names) in SECTIONS.items():
    listed = ", ".join(f"`{name}`" for name in sorted(names, key=lambda x: (x.strip("_"), x)))
    print(f"\n## {title}\n\n{sentence}\n\n{textwrap.fill(listed, 100)}")
