"""The update of a moving average of weights. An average has the same storages as a weight."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

from samebits.arrays import arguments, dtypes
from samebits.arrays.caches import cached_property
from samebits.arrays.library import Array
from samebits.graph.kernel import Kernel, Tracer
from samebits.graph.node import Level
from samebits.graph.rounding import cast
from samebits.graph.value import where
from samebits.optim import control, settings
from samebits.optim.flat import FlatState
from samebits.optim.leaves import LeafTask
from samebits.optim.rules.sgd import SGD
from samebits.optim.rules.terms import average
from samebits.optim.state import buffer_spec
from samebits.optim.update import noise_of
from samebits.optim.weights import REMAINDERS, WEIGHT_STORAGES, storage_among, weight_storage
from samebits.precision.names import dtype_name
from samebits.targets.program import Program, Spec

_DECAYS = arguments.Interval(0, 1, "[]")
_FOLLOWED = "followed."
_LENT = {slot: _FOLLOWED + slot for slot in REMAINDERS}
"""For each slot of an optimizer's remainders, its name in the kernel of an average."""


@dataclasses.dataclass(frozen=True)
class AverageOptions:
    """The arguments of `samebits.ema`. An average is stored as plain SGD stores a weight."""

    decay: Any
    weights: str
    dtype: str | None
    seed: Any
    compiled: bool

    @classmethod
    def checked(cls, decay: Any, weights: str, dtype: Any, seed: Any, compiled: bool) -> Self:
        """Check the arguments that a user gave."""
        dtype = (
            None
            if dtype is None
            else arguments.choice("dtype", dtype_name("dtype", dtype), dtypes.FLOATS)
        )
        made = cls(
            arguments.hyperparameter("decay", decay, _DECAYS), weights, dtype, seed, compiled
        )
        return dataclasses.replace(made, weights=made.recipe.recipe.weights, seed=made.run.seed)

    @cached_property
    def values(self) -> dict[str, Any]:
        """The arguments of the plain SGD whose storage the average uses."""
        given = {"weights": self.weights, "seed": self.seed, "compiled": self.compiled}
        return settings.with_defaults(SGD, given)

    @cached_property
    def recipe(self) -> settings.BoundRecipe:
        """The recipe of that SGD."""
        return settings.bind_recipe(SGD, self.values)

    @cached_property
    def run(self) -> settings.RunOptions:
        """The run options of that SGD."""
        return settings.run_options(self.values)

    def decay_or(self, given: Any) -> Any:
        """The `given` decay, checked, or for None the average's own."""
        return self.decay if given is None else arguments.hyperparameter("decay", given, _DECAYS)

    def dtype_for(self, weight: Array) -> str:
        """The dtype of a weight's average."""
        own = dtypes.name_of(weight.dtype)
        return self.dtype if self.dtype and own in dtypes.FLOATS else own


def follow(
    flat: FlatState,
    weights: Sequence[Array | None],
    states: Sequence[Mapping[str, Array]],
    decay: object,
    *,
    in_place: bool,
) -> None:
    """Move the averages in `flat` toward some weights, or with a `decay` of None set them.

    Of the optimizer's `states` for those weights, only the remainders are read.
    """
    borrowed = [
        {lent: state[slot] for slot, lent in _LENT.items() if slot in state} for state in states
    ]
    try:
        for own, more in zip(flat.states, borrowed, strict=True):
            own.update(more)
        numbers = [] if decay is None else [decay]
        flat.run_task(AverageTask, not numbers, inputs=weights, numbers=numbers, in_place=in_place)
    finally:
        for own, more in zip(flat.states, borrowed, strict=True):
            for slot in more:
                own.pop(slot, None)


@dataclasses.dataclass(frozen=True, eq=False)
class AverageTask(LeafTask):
    """Moves each average, in the slot "weight", toward a parameter plus its remainder, if any."""

    starts: bool

    input_slot = f"{_FOLLOWED}weight"
    input_label = "The parameter"

    def label(self, argument: int) -> str:
        rank, slot = self.places[argument]
        if rank is not None and slot == "weight":
            return f"The average of {self.roster.names[rank]!r}"
        return super().label(argument)

    def build(self, specs: Sequence[Spec]) -> Program:
        program, launches = Program(specs), []
        run, registers = self.registers(specs)
        for rank, slots in registers.items():
            own, given = specs[slots["weight"]], specs[slots[self.input_slot]]
            lent = [slot for slot in slots if slot.startswith(_FOLLOWED)]
            self.expect_state(specs, rank, slots, self.wanted(specs, rank, slots), besides=lent)
            self._require_alike(slots[self.input_slot], given, own)
            dtype, theirs = dtypes.real(own.dtype), dtypes.real(given.dtype)
            source = storage_among([slot.removeprefix(_FOLLOWED) for slot in lent], theirs)
            storage = self.recipe(rank, own).weights
            kernel = _kernel(storage, dtype, source, theirs, self.starts, "offset" in slots)
            for node in (x for x in kernel.inputs if x.attr in _LENT.values()):
                self.expect(specs, slots[node.attr], buffer_spec(given, node.dtype))
            if not self.starts:
                slots["decay"] = program.number(0, dtypes.compute_dtype(dtype))
            launches.append((kernel, run | slots, rank))
        program.launch_each(launches)
        if not self.starts:
            program.launch(_counting_kernel(), run)
        return program

    def _require_alike(self, register: int, given: Spec, own: Spec) -> None:
        kinds = dtypes.COMPONENTS if own.dtype in dtypes.COMPONENTS else dtypes.FLOATS
        if given.shape != own.shape or given.dtype not in kinds:
            raise ValueError(
                f"{self.label(register)} is {given}, but its average is {own}. Pass the parameters "
                "that the average was made for, or start a new one."
            )


@functools.lru_cache(maxsize=256)
def _kernel(
    storage: str, dtype: str, source: str, followed_dtype: str, starts: bool, is_shard: bool
) -> Kernel:
    t, wide, weights = Tracer(), dtypes.compute_dtype(dtype), weight_storage(storage, dtype)
    new = cast(WEIGHT_STORAGES[source].read(t, followed_dtype, _FOLLOWED), wide)
    count = t.read("step", "int32", Level.LEAF)
    if not starts:
        old, decay = weights.read(t, dtype), t.read("decay", wide, Level.SHARED)
        new = where(old == new, new, average(old, new, decay))  # Or inf - inf would give NaN.
        t.write("step", count := control.increment(count), Level.LEAF)
    # With the optimizer's noise, the average would round up just when the weight does.
    visible, remainder = weights.split(new, dtype, noise_of(t, count, is_shard, "average."))
    t.write("weight", visible)
    if weights.slot and remainder is not None:
        t.write(weights.slot, remainder)
    return t.kernel()


@functools.cache
def _counting_kernel() -> Kernel:
    t = Tracer()
    t.write("run.step", control.increment(t.read("run.step", "int32", Level.SHARED)), Level.SHARED)
    return t.kernel()
