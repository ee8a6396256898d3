"""Moves values into, out of and between storages, without taking a step."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence

from samebits.arrays import dtypes
from samebits.graph.kernel import Kernel, Tracer
from samebits.graph.node import Level
from samebits.graph.rounding import cast
from samebits.graph.value import Value, apply, const, convert, is_nan, where
from samebits.optim.leaves import LeafTask
from samebits.optim.moments import MOMENT_STORAGES
from samebits.optim.settings import Recipe
from samebits.optim.state import buffer_spec, moment_names
from samebits.optim.update import noise_of, update_of
from samebits.optim.weights import (
    WEIGHT_STORAGES,
    Noise,
    WeightStorage,
    storage_among,
    weight_storage,
)
from samebits.targets.program import Program, Spec

_MISMATCH = "now.mismatch"


@dataclasses.dataclass(frozen=True, eq=False)
class MastersTask(LeafTask):
    """Reads or sets the weights at full precision.

    "read" gives each leaf a "master". "load" sets weight and remainder from one. "seed" sets only
    the remainder, and gives the run a "mismatch": one more than the rank of a weight that is not
    its master rounded, or 0.
    """

    action: str

    input_slot = "master"
    input_label = "The master weight of"

    def build(self, specs: Sequence[Spec]) -> Program:
        program, launches = Program(specs), []
        run, registers = self.registers(specs)
        run[_MISMATCH] = program.temporary("int32")
        for rank, slots in registers.items():
            recipe = self.recipe(rank, weight := specs[slots["weight"]])
            wanted = self.wanted(specs, rank, slots)
            self.expect_state(specs, rank, slots, wanted)
            master = buffer_spec(weight, dtypes.compute_dtype(weight.dtype))
            if self.action == "read":
                slots["master"] = program.result(master, like=slots["weight"], tag=(rank, "master"))
            elif specs[slots["master"]] != master:
                raise ValueError(
                    f"{self.label(slots['master'])} is {specs[slots['master']]}, but should be "
                    f"{master}. Pass the weight at full precision."
                )
            kernel = _master_kernel(
                self.action, recipe.weights, dtypes.real(weight.dtype), "offset" in slots
            )
            launches.append((kernel, run | slots, rank))
        program.launch_each(launches)
        if self.action == "seed":
            report = program.result(Spec("int32", ()), like=run["run.step"], tag=(None, "mismatch"))
            program.launch(_report_kernel(), {_MISMATCH: run[_MISMATCH], "report": report})
        return program


def _transfer_noise(t: Tracer, is_shard: bool) -> Noise:
    """Noise that no step uses."""
    return noise_of(t, t.read("step", "int32", Level.LEAF), is_shard, purpose="transfer.")


@functools.cache
def _master_kernel(action: str, weights: str, dtype: str, is_shard: bool) -> Kernel:
    t, storage = Tracer(), weight_storage(weights, dtype)
    if action == "read":
        t.write("master", storage.read(t, dtype))
        return t.kernel()
    master = t.read("master", dtypes.compute_dtype(dtype))
    visible, remainder = storage.split(master, dtype, _transfer_noise(t, is_shard))
    if action == "load":
        t.write("weight", visible)
    else:
        given = cast(t.read("weight", dtype), master.dtype)
        ours, usual = (cast(x, master.dtype) == given for x in (visible, cast(master, dtype)))
        mismatch = where(ours | usual | (is_nan(given) & is_nan(master)), 0, t.rank() + 1)
        t.write(_MISMATCH, apply("peak", mismatch), Level.SHARED)
        if remainder is not None:
            remainder = where(ours, remainder, _largest_remainder(remainder, usual))
    if storage.slot and remainder is not None:
        t.write(storage.slot, remainder)
    return t.kernel()


def _largest_remainder(like: Value, wanted: Value) -> Value:
    """The remainder for a tie that the caller rounded toward zero, while `split` rounds away.

    The exact one does not fit in the integer dtype, so this is the largest that does.
    """
    if like.dtype not in dtypes.INTEGERS:
        return cast(const(0, "float32"), like.dtype)
    largest = (1 << (8 * dtypes.itemsize(like.dtype) - 1)) - 1
    return convert(where(wanted, const(largest, "int32"), 0), like.dtype)


@functools.cache
def _report_kernel() -> Kernel:
    t = Tracer()
    t.write("report", t.read(_MISMATCH, "int32", Level.SHARED), Level.SHARED)
    return t.kernel()


@dataclasses.dataclass(frozen=True, eq=False)
class ConvertTask(LeafTask):
    """Gives each leaf a new "weight" and new buffers, in its recipe's storages.

    The old storages are told by the names in the leaf's state. A moment under its plain name may
    have any floating dtype, as those of torch.optim and optax have.
    """

    def build(self, specs: Sequence[Spec]) -> Program:
        program, launches = Program(specs), []
        run, registers = self.registers(specs)
        for rank, slots in registers.items():
            recipe = self.recipe(rank, weight := specs[slots["weight"]])
            wanted = {"weight": weight, **self.wanted(specs, rank, slots)}
            held = {slot: dtypes.real(specs[register].dtype) for slot, register in slots.items()}
            dtype, sources = held["weight"], self._sources(rank, recipe, held)
            small = update_of(recipe, self.flags, dtype, dtype).leaf.slots
            storages = recipe.weights, recipe.moments, recipe.rule.squares
            kernels = [_convert_kernel(*storages, sources.without(small), dtype, "offset" in slots)]
            kernels += [_cast_kernel(name, held.get(name, dtype), dtype) for name in small]
            for kernel in kernels:
                for node in kernel.inputs:
                    if node.level is not Level.SHARED and node.attr != "weight":
                        spec = buffer_spec(weight, node.dtype, small.get(node.attr, node.level))
                        self._expect_slot(specs, rank, slots, node.attr, spec)
                for output in kernel.outputs:
                    slot = output.slot.removeprefix("new.")
                    like = slots[slot if slot in small else "weight"]
                    slots[output.slot] = program.result(wanted[slot], like, tag=(rank, slot))
                launches.append((kernel, run | slots, rank))
        program.launch_each(launches)
        return program

    def _expect_slot(
        self, specs: Sequence[Spec], rank: int, slots: Mapping[str, int], slot: str, spec: Spec
    ) -> None:
        if slot not in slots:
            name = self.roster.names[rank]
            raise ValueError(f"The state of {name!r} lacks {slot!r}. Pass a whole state.")
        self.expect(specs, slots[slot], spec)

    def _sources(self, rank: int, recipe: Recipe, held: Mapping[str, str]) -> _Sources:
        moments, leaf = [], self.roster.names[rank]
        for name in moment_names(recipe, self.flags):
            found = [key for key, s in MOMENT_STORAGES.items() if name + s.suffix in held]
            if not found or held.get(name, "float32") not in dtypes.FLOATS:
                raise ValueError(
                    f"The state of {leaf!r} holds {', '.join(self.held[rank])}, but no moment "
                    f"{name!r}. It was made by another rule, or with other switches."
                )
            moments.append((name, found[0], held.get(name)))
        return _Sources(WEIGHT_STORAGES[storage_among(held, held["weight"])], tuple(moments))


@dataclasses.dataclass(frozen=True)
class _Sources:
    weights: WeightStorage
    moments: tuple[tuple[str, str, str | None], ...]
    """For each moment its name, its storage, and its dtype if it is held under the plain name."""

    def without(self, names: Collection[str]) -> _Sources:
        return _Sources(self.weights, tuple(x for x in self.moments if x[0] not in names))


@functools.lru_cache(maxsize=64)
def _cast_kernel(name: str, held: str, weight_dtype: str) -> Kernel:
    """Converts a moment of `moments.shaped`, which is always stored in the compute dtype."""
    t = Tracer()
    t.write(f"new.{name}", cast(t.read(name, held), dtypes.compute_dtype(weight_dtype)))
    return t.kernel()


@functools.lru_cache(maxsize=256)
def _convert_kernel(
    storage: str,
    moments: str,
    squares: frozenset[str],
    sources: _Sources,
    dtype: str,
    is_shard: bool,
) -> Kernel:
    t, wide = Tracer(), dtypes.compute_dtype(dtype)
    noise, weights = _transfer_noise(t, is_shard), weight_storage(storage, dtype)
    visible, remainder = weights.split(sources.weights.read(t, dtype), dtype, noise)
    t.write("new.weight", visible)
    if weights.slot and remainder is not None:
        t.write(f"new.{weights.slot}", remainder)
    for name, old, held in sources.moments:
        is_square = name in squares
        value = cast(MOMENT_STORAGES[old].read(t, name, held or wide, is_square), wide)
        MOMENT_STORAGES[moments].write(t, f"new.{name}", value, is_square, noise)
    return t.kernel()
