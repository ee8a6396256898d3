"""A step on a mesh of CPU devices. Its products would be far too slow as operations."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax

from samebits.targets.kinds import Product
from samebits.targets.program import Program
from samebits.targets.xla import ffi, partitioning
from samebits.targets.xla.guards import Guarded


class Gathering(Guarded):
    """Each device gathers the factors of a product, and makes a native call for all of it."""

    def __init__(self) -> None:
        super().__init__(compiled=True)

    def product(self, product: Product, program: Program, registers: Any) -> None:
        """A step's products give whole registers."""
        read = list(dict.fromkeys(product.registers(0)))
        part = Program([program.specs[register] for register in read])
        local = {register: i for i, register in enumerate(read)}
        part.add(dataclasses.replace(product, needed=None).renumbered(local, [0]))
        axes = [[None] * len(part.specs[i].shape) for i in (*local.values(), *part.results)]
        (registers[product.out.register],) = partitioning.partitioned(
            lambda _, arrays: jax.jit(functools.partial(ffi.call, program=part))(*arrays),
            [partitioning.pack(registers[register]) for register in read],
            axes,
            repr((part.specs, part.launches)),
        )
