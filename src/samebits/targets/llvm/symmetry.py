"""The product of a matrix and its transpose is symmetric to the bit, so a part of it is copied."""

from __future__ import annotations

import dataclasses

from samebits.targets.building import blocks
from samebits.targets.kinds import Product
from samebits.targets.views import Name, View

_STRIP = 96
"""Columns in a strip. With fewer, packing the left factor again costs more than is saved."""


def in_parts(product: Product) -> list[Product]:
    """The strips on and below the diagonal and their mirror images, or just the product."""
    _, rows, columns = product.groups
    a, b, out, *others = product.views
    if not (a and b and out) or any(others) or product.skips or (len(rows), len(columns)) != (1, 1):
        return [product]
    (m,), (n,) = rows, columns
    if _swapped(a, m, n) != b or (size := out.length(m)) < 2 * _STRIP:
        return [product]

    def cut(view: View, rows: range, columns: range) -> View:
        for name, span in (m, rows), (n, columns):
            view = view.split(name, {name: (len(span), 1)}, span.start)
        return view

    parts = []
    for strip in blocks(size, _STRIP):
        below, right = (range(strip.start, size), strip), (strip, range(strip.stop, size))
        factors = {"a": cut(a, *below), "b": cut(b, *below), "out": cut(out, *below)}
        parts.append(dataclasses.replace(product, **factors))  # type: ignore[arg-type]
        if right[1]:
            source = cut(_swapped(out, m, n), *right)
            parts.append(Product(cut(out, *right), product.dtype, start=source, finishes=False))
    return parts


def _swapped(view: View, m: Name, n: Name) -> View:
    return view._replace(axes={{m: n, n: m}.get(k, k): x for k, x in view.axes.items()})
