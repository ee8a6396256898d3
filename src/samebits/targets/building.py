"""Adds launches on views to a program: sums of products, and formulas."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

from samebits.arrays import dtypes
from samebits.graph import chains
from samebits.graph.kernel import Kernel, Output
from samebits.graph.node import Level, make
from samebits.graph.rounding import cast
from samebits.graph.rows import Rows, in_turn, row_sum
from samebits.graph.value import Value
from samebits.targets.kinds import Product
from samebits.targets.program import Program
from samebits.targets.views import Lengths, Name, View


class Sum:
    """A sum of products whose terms come in order, but in any number of pieces."""

    def __init__(self, program: Program, out: View, dtype: str, *, skips: bool = False) -> None:
        self._program, self._model = program, Product(out, dtype, skips=skips)
        self._pieces: list[tuple[int, int]] = []
        """For each piece, the number of its chain and its position among the launches."""

    def add(self, a: View, b: View, summed: Sequence[Name], first: int = 0) -> Sum:
        """Add the products of `a` and `b` along the axes `summed`, as the terms from `first` on."""
        lengths = [(a if name in a.axes else b).length(name) for name in summed]
        end = first + math.prod(lengths)
        cuts = range(first - first % chains.CHAIN + chains.CHAIN, end, chains.CHAIN)
        for begin, stop in itertools.pairwise([first, *cuts, end] if first < end else []):
            terms = range(begin - first, stop - first)
            self._append(begin // chains.CHAIN, a=a, b=b, summed=tuple(summed), terms=terms)
        return self

    def finish(self, addend: View | None = None) -> None:
        """Link the pieces: each passes its sums on, and the last adds `addend` and writes `out`."""
        if not self._pieces or (addend and self._pieces[0][0] != self._pieces[-1][0]):
            self._append(-1)
        launches, (out, dtype) = self._program.launches, (self._model.out, self._model.dtype)
        lengths = {name: axis.length for name, axis in out.axes.items()}
        running: View | None = None
        total: View | None = None
        for (chain, i), following in itertools.zip_longest(self._pieces, self._pieces[1:]):
            start, earlier = (total, addend) if chain < 0 else (running, total or addend)
            if following is None:
                target = out
            elif following[0] == chain:
                target = running = running or self._program.scratch(dtype, lengths)
                earlier = None
            else:
                target, earlier = total or self._program.scratch(dtype, lengths), total
                running, total = None, target
            piece = launches[i]
            assert isinstance(piece, Product)
            launches[i] = self._program.checked(
                dataclasses.replace(
                    piece, out=target, start=start, addend=earlier, finishes=following is None
                )
            )

    def _append(self, chain: int, **fields: object) -> None:
        self._pieces.append((chain, len(self._program.launches)))
        self._program.launches.append(dataclasses.replace(self._model, **fields))  # type: ignore[arg-type]


def copy(program: Program, source: View | None, target: View) -> None:
    """Give `target` the values of `source`, subnormals too, or zeros. Their dtype is the same."""
    dtype = dtypes.compute_dtype(program.specs[target.register].dtype)
    program.launches.append(program.checked(Product(target, dtype, start=source, finishes=False)))


class Sweep:
    """A kernel over rows under construction, on views. It is launched when its `with` ends."""

    def __init__(self, program: Program, lengths: Lengths, row: Sequence[Name] = ()) -> None:
        self._program, self._lengths = program, lengths
        self._rows = Rows(tuple(lengths.values()), tuple(map(list(lengths).index, row)))
        self._of_rows = {name: n for name, n in lengths.items() if name not in tuple(row)}
        self._slots: dict[str, int] = {}
        self._outputs: list[Output] = []
        self._moves: list[tuple[View, View]] = []

    def read(self, view: View, level: Level = Level.ELEMENT) -> Value:
        """A view's values as they are stored."""
        dtype, shape = self._program.specs[view.register]
        level = level if shape else Level.SHARED
        return Value(make("input", dtype, attr=self._slot(view, level, False), level=level))

    def write(self, view: View, x: Value, level: Level = Level.ELEMENT) -> None:
        """Store values, rounded to the view's dtype."""
        x = cast(x, self._program.specs[view.register].dtype)
        self._outputs.append(Output(self._slot(view, level, True), level, x.node))

    def _slot(self, view: View, level: Level, is_written: bool) -> str:
        register = view.register
        if level is Level.ELEMENT:
            register = self._program.alias(view, list(self._lengths))
        elif level is Level.GROUP and is_written:
            own = self._program.scratch(self._program.specs[register].dtype, self._of_rows)
            self._moves.append((own, view))
            register = own.register
        elif level is Level.GROUP:
            register = packed(self._program, view, self._of_rows).register
        self._slots[slot := str(len(self._slots))] = register
        return slot

    def __enter__(self) -> Sweep:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None and self._outputs:
            kernel = Kernel(tuple(self._outputs), over_rows=True)
            self._program.launch(kernel, self._slots, rows=self._rows)
            with Sweep(self._program, self._of_rows) as sweep:
                for source, target in self._moves:
                    sweep.write(target, sweep.read(source))


def packed(program: Program, view: View, lengths: Lengths) -> View:
    """A contiguous temporary with a view's values, as a kernel needs for per-row inputs."""
    (dtype, shape), register = program.specs[view.register], view.register
    is_whole = shape == tuple(lengths.values()) and view == View.of(register, shape, lengths)
    if is_whole and register in program.scratches:
        return view
    with Sweep(program, lengths) as sweep:
        sweep.write(whole := program.scratch(dtype, lengths), sweep.read(view))
    return whole


def add_up(
    program: Program,
    terms: View,
    lengths: Lengths,
    out: View,
    dtype: str,
    kept: Sequence[Name] = (),
) -> None:
    """Sum `terms` as `samebits.sum` would, along the axes that `out` lacks and are not `kept`."""
    names = list(lengths)
    summed = tuple(i for i, name in enumerate(names) if name not in (*out.axes, *kept))
    steps = in_turn(Rows(tuple(lengths.values()), summed))
    for rows in steps:
        own, row = dict(zip(names, rows.shape, strict=False)), [names[i] for i in rows.axes]
        left = {name: n for name, n in own.items() if name not in row}
        target = out if rows is steps[-1] else program.scratch(dtype, left)
        with Sweep(program, own, row) as sweep:
            sweep.write(target, row_sum(cast(sweep.read(terms), dtype)), Level.GROUP)
        terms = target


def blocks(length: int, size: int) -> Iterator[range]:
    """Spans of at most `size` that cover `range(length)`."""
    return (range(i, min(i + size, length)) for i in range(0, length, size))
