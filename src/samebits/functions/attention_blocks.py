"""The maths of attention and of its gradients, a block of scores at a time.

The axes are h for the heads of the keys, g for the queries' heads that share one of those, i for
queries, j for keys, d along a query or a key, and e along a value. Every sum over i or j is a
chain that leaves out the terms whose weight is zero. So no bit depends on the blocks.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

from samebits.functions.softmax_formulas import nonzero, shift_of
from samebits.graph.elementary import exp_nonpositive
from samebits.graph.node import Level
from samebits.graph.rounding import cast
from samebits.graph.rows import row_sum
from samebits.graph.value import Value, const, where
from samebits.targets.building import Sum, Sweep, blocks
from samebits.targets.program import Program
from samebits.targets.views import Lengths, View

_LINE = 16
"""Float32s in a cache line. Rows of scores lie an odd number of lines apart, in different sets."""


class _Sizes(NamedTuple):
    """Block sizes: queries in the forward pass, which takes all keys; queries and keys backward."""

    forward: int
    queries: int
    keys: int


_IN_CACHE, _AT_ONCE = _Sizes(128, 256, 256), _Sizes(1024, 1024, 1024)
_MOST_BLOCKS = 16
"""The most query blocks in the backward pass, so that launches grow only with the keys."""


@dataclasses.dataclass(frozen=True)
class Attention:
    """Attention's forward and backward passes, each the body of an `Each`.

    Their views are q, k, v, the result, and a `shift` and a `total` for each query. There may be a
    mask, a scale, and `earlier`, the causal mask. `backward` also gets `grad`, `dq` and so on.
    """

    lengths: Mapping[str, int]
    wide: str

    def forward(self, program: Program, x: Mapping[str, View], items: Lengths | None) -> None:
        """Takes each query's largest score, then the chains of its weights and weighted values."""
        sizes, (queries, keys) = self._sizes(items), self._of("ij")
        size = min(queries, sizes.forward)
        room = self._room(program, items, size, keys)
        sums = program.scratch(self.wide, self._over(items, "gie"))
        for i in blocks(queries, size):
            j = range(self._seen(x, i))
            own = {name: view.part(i=i, j=j) for name, view in x.items()}
            weights = self._scores(program, room, own["q"], own["k"], i, j)
            with Sweep(program, self._over(items, "gij", i=len(i), j=len(j)), "j") as sweep:
                scores = self._masked(sweep, own, sweep.read(weights))
                sweep.write(weights, exp_nonpositive(scores - shift_of(scores)))
                sweep.write(own["shift"], shift_of(scores), Level.GROUP)
            for out, values in (own["total"], own["one"]), (sums.part(i=i), own["v"]):
                total = Sum(program, out, self.wide, skips=values is own["v"])
                (total.add(weights, values, "j") if j else total).finish()
        with Sweep(program, self._over(items, "gie")) as sweep:
            sweep.write(x["result"], sweep.read(sums) / nonzero(sweep.read(x["total"])))

    def backward(self, program: Program, x: Mapping[str, View], items: Lengths | None) -> None:
        """Computes the weights again. `dk` and `dv` sum by query, and within a query by head."""
        sizes, (group, queries, keys) = self._sizes(items), self._of("gij")
        size = max(sizes.queries, -(-queries // _MOST_BLOCKS))
        rooms = [
            self._room(program, items, min(size, queries), min(sizes.keys, keys)) for _ in "ps"
        ]
        x = {
            **x,
            **{k: program.scratch(self.wide, self._over(items, "gi")) for k in ("mean", "unit")},
        }
        with Sweep(program, self._over(items, "gie"), "e") as sweep:
            grad, result = (cast(sweep.read(x[name]), self.wide) for name in ("grad", "result"))
            sweep.write(x["mean"], row_sum(grad * result), Level.GROUP)
        with Sweep(program, self._over(items, "gi")) as sweep:
            sweep.write(x["unit"], 1 / nonzero(sweep.read(x["total"])))

        def sums(names: str, **span: range) -> dict[str, Sum]:
            wanted = (name for name in names if f"d{name}" in x)
            return {k: Sum(program, x[f"d{k}"].part(**span), self.wide, skips=True) for k in wanted}

        by_query = {i: sums("q", i=i) for i in blocks(queries, size)}
        for j in blocks(keys, sizes.keys):
            by_key = sums("kv", j=j)
            for i in (i for i in by_query if j.start < self._seen(x, i)):
                own = {name: view.part(i=i, j=j) for name, view in x.items()}
                weights = self._scores(program, rooms[0], own["q"], own["k"], i, j)
                changes = self._scores(program, rooms[1], own["grad"], own["v"], i, j)
                with Sweep(program, self._over(items, "gij", i=len(i), j=len(j)), "j") as sweep:
                    self._slopes(sweep, own, weights, changes)
                for name, total in by_key.items():
                    a, b = (changes, own["q"]) if name == "k" else (weights, own["grad"])
                    total.add(a, b, "ig", i.start * group)
                for total in by_query[i].values():
                    total.add(changes, own["k"], "j", j.start)
            for total in by_key.values():
                total.finish()
        for total in (total for own_sums in by_query.values() for total in own_sums.values()):
            total.finish()

    def _sizes(self, items: Lengths | None) -> _Sizes:
        """The block sizes. On a CPU they fit the cache, which a group's query heads share."""
        if items is not None:
            return _AT_ONCE
        forward, backward = (max(1, n // self.lengths["g"]) for n in _IN_CACHE[:2])
        return _Sizes(forward, backward, _IN_CACHE.keys)

    def _slopes(self, sweep: Sweep, x: Mapping[str, View], weights: View, changes: View) -> None:
        """In place, turns `weights` into probabilities and `changes` into the gradient of q.k."""
        e = exp_nonpositive(self._masked(sweep, x, sweep.read(weights)) - sweep.read(x["shift"]))
        p = where(e == 0, 0, e * sweep.read(x["unit"]))
        slope = where(p == 0, 0, p * (sweep.read(changes) - sweep.read(x["mean"])))
        sweep.write(weights, p)
        sweep.write(changes, slope * self._scale(sweep, x))
        if "dmask" in x:
            sweep.write(x["dmask"], slope)

    def _masked(self, sweep: Sweep, x: Mapping[str, View], products: Value) -> Value:
        scores = products * self._scale(sweep, x)
        for mask in (sweep.read(x[name]) for name in ("mask", "earlier") if name in x):
            if mask.dtype != "bool":
                mask = cast(mask, self.wide)
                scores, mask = scores + mask, mask != -math.inf
            scores = where(mask, scores, -math.inf)
        return scores

    def _scale(self, sweep: Sweep, x: Mapping[str, View]) -> Value:
        if "scale" in x:
            return sweep.read(x["scale"])
        return const(1 / math.sqrt(max(1, self.lengths["d"])), self.wide)

    def _scores(self, program: Program, room: View, a: View, b: View, i: range, j: range) -> View:
        out = room.part(i=range(len(i)), j=range(len(j)))
        Sum(program, out, self.wide).add(a, b, "de").finish()
        return out

    def _room(self, program: Program, items: Lengths | None, queries: int, keys: int) -> View:
        pitch = (-(-keys // _LINE) | 1) * _LINE
        return program.scratch(self.wide, self._over(items, "gij", i=queries, j=pitch))

    def _seen(self, x: Mapping[str, View], i: range) -> int:
        """How many leading keys the queries `i` may see."""
        queries, keys = self._of("ij")
        return max(0, i.stop + keys - queries) if "earlier" in x else keys

    def _of(self, letters: str) -> list[int]:
        return [self.lengths[letter] for letter in letters]

    def _over(self, items: Lengths | None, letters: str, **other: int) -> Lengths:
        return {**(items or {}), **{k: other.get(k, self.lengths[k]) for k in letters}}
