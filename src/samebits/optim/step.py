"""The whole step as one program: measure, decide, update, accumulate."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from samebits.arrays import dtypes
from samebits.arrays.caches import cached_property
from samebits.arrays.finding import library_of
from samebits.arrays.library import Array
from samebits.graph.kernel import Kernel
from samebits.graph.node import Level
from samebits.optim import control, whole
from samebits.optim.leaves import LeafTask
from samebits.optim.settings import BoundRecipe, RunOptions, StepFlags
from samebits.optim.state import RUN_SPECS, buffer_spec
from samebits.optim.update import update_of
from samebits.schedules._schedule import Schedule, rate_kernel
from samebits.schedules._traced import TracedSchedule
from samebits.targets.program import Program, Spec
from samebits.targets.sections import Includer

_LR_SCALE, _MAX_GRAD_NORM, _FIRST_NUMBER = range(3)


def step_numbers(
    run: RunOptions, recipes: Sequence[BoundRecipe], lr_scale: Any, step: Array
) -> list[Any]:
    """The numbers of a call, in the order in which `StepTask` takes them.

    With blanks, one more follows for each leaf: 1 if it has a gradient, 0 for a blank.
    """
    own = (x(step) if type(x) is TracedSchedule else x for item in recipes for x in item.numbers)
    return [lr_scale, run.max_grad_norm, *own]


def measures(flags: StepFlags) -> dict[str, Callable[..., Kernel]]:
    """The passes over the gradients that must end before any weight is updated."""
    if flags.clips:
        return {"first": control.first_pass, "second": control.second_pass}
    return {"first": control.first_pass} if flags.skips else {}


@dataclasses.dataclass(frozen=True, eq=False)
class StepTask(LeafTask):
    """One call of an optimizer. With `as_delta` the weights stay, and each leaf gets a "delta".

    A `stage` runs one part alone: the "first" or "second" pass over the gradients, or the "update".
    The passes' results, `control.MEASURES`, are then arrays of the call, so that processes can
    reduce them between stages. The stage "check" writes nothing, and only raises the same errors.
    """

    as_delta: bool = False
    stage: str | None = None

    @cached_property
    def run_specs(self) -> Mapping[str, Spec]:
        return RUN_SPECS | control.MEASURES if self.stage else RUN_SPECS

    def build(self, specs: Sequence[Spec]) -> Program:
        program, flags = Program(specs), self.flags
        run, registers = self.registers(specs)
        run = {slot: program.temporary(*spec) for slot, spec in control.HANDED_ON.items()} | run
        numbers = functools.cache(functools.partial(self._numbers, program))
        rates: dict[Schedule | None, dict[str, int]] = {None: {}}
        for schedule in (recipe.schedule for recipe in self.recipes):
            if schedule and schedule not in rates:
                rates[schedule] = {"rate": program.temporary("float32")}
                kernel = rate_kernel(schedule, "int32", "float32", Level.SHARED)
                program.launch(kernel, rates[schedule] | {"step": run["run.step"]})

        leaves, first_presence = [], _FIRST_NUMBER + sum(recipe.size for recipe in self.recipes)
        for i, (rank, slots) in enumerate(registers.items()):
            recipe = self.recipe(rank, weight := specs[slots["weight"]])
            wanted, grad = self.wanted(specs, rank, slots), None
            if self.roster.has_input[rank]:
                grad = self._gradient_dtype(specs, slots["grad"], weight)
            self.expect_state(specs, rank, slots, wanted)
            dtype = dtypes.compute_dtype(weight.dtype)
            if flags.has_blanks:
                slots["now.present"] = program.number(first_presence + i, "float32")
            if self.as_delta:
                delta = buffer_spec(weight, dtype)
                slots["delta"] = program.result(delta, like=slots["weight"], tag=(rank, "delta"))
                if flags.accumulate == 1 and specs[slots["grad"]] == delta:
                    program.recycled[slots["delta"]] = slots["grad"]
            update = update_of(
                recipe, flags, dtypes.real(weight.dtype), grad, self.as_delta, "offset" in slots
            )
            slots = run | rates[recipe.schedule] | numbers(self.roster.choices[rank], dtype) | slots
            leaves.append((update, (dtype, grad), slots, rank))

        for stage, kernel_for in measures(flags).items():
            if self.stage in (None, stage):
                program.launch_each((kernel_for(flags, *d), s, r) for _, d, s, r in leaves)
        if self.stage not in (None, "update"):
            return program
        program.launch(control.decision_kernel(flags), run)
        program.launch_each((x.kernel, s, r) for x, _, s, r in leaves if not x.is_whole)
        includer = Includer(program)
        for update, slots in ((x, s) for x, _, s, _ in leaves if x.is_whole):
            own = tuple((slot, program.specs[register]) for slot, register in slots.items())
            includer.include(whole.program_for(update, own), list(slots.values()))
        if flags.accumulate > 1:
            program.launch_each(
                (control.accumulate_kernel(flags, *d), s, r) for _, d, s, r in leaves if d[1]
            )
            program.launch_each((control.closing_kernel(), s, r) for _, _, s, r in leaves)
        return program

    def _numbers(self, program: Program, choice: int, dtype: str) -> dict[str, int]:
        first = _FIRST_NUMBER + sum(recipe.size for recipe in self.recipes[:choice])
        positions = {f"number.{i}": first + i for i in range(self.recipes[choice].size)}
        positions |= {"lr_scale": _LR_SCALE, "max_grad_norm": _MAX_GRAD_NORM}
        return {slot: program.number(position, dtype) for slot, position in positions.items()}

    def _gradient_dtype(self, specs: Sequence[Spec], register: int, weight: Spec) -> str:
        grad = specs[register]
        if grad.shape != weight.shape:
            raise ValueError(
                f"{self.label(register)} has shape {grad.shape}, but the parameter has shape "
                f"{weight.shape}. Pass the gradient that belongs to it."
            )
        allowed = [weight.dtype]
        if weight.dtype in dtypes.FLOATS:
            allowed = list(dtypes.FLOATS[: None if weight.dtype == "float64" else -1])
        if grad.dtype not in allowed:
            raise TypeError(
                f"{self.label(register)} has dtype {grad.dtype}. For a {weight.dtype} parameter, "
                f"convert it to {' or '.join(allowed)}."
            )
        return dtypes.real(grad.dtype)


def check_loss_scale(run: RunOptions, state: Mapping[str, Array], names: Sequence[str]) -> None:
    """Raise FloatingPointError if gradients overflow although the loss scale is at its floor."""
    policy = run.flags.dynamic_scale
    if policy and int(state["good_steps"]) < 0:
        raise FloatingPointError(
            f"The gradient of {names[int(state['first_nonfinite'])]!r} is not finite, although the "
            f"loss scale is at its floor of {policy.minimum:g}, so scaling is not the cause. Look "
            "for an overflow or a NaN in the forward pass or the data, or lower the learning rate."
        )


def scale_fits(run: RunOptions, scale: float) -> bool:
    """Whether a state's loss scale is one that these options can lead to."""
    policy = run.flags.dynamic_scale
    low, high = (policy.minimum, policy.maximum) if policy else (run.initial_scale,) * 2
    return dtypes.rounded(low, "float32") <= scale <= dtypes.rounded(high, "float32")


def can_check(state: Mapping[str, Array]) -> bool:
    """Whether the loss scale can be read without breaking a trace or waiting for a device."""
    return library_of(state["loss_scale"], "The state's loss_scale").is_readable(
        state["loss_scale"]
    )
