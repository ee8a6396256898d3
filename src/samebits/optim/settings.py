"""An optimizer's arguments, checked and split into compile-time options and run-time numbers."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from samebits.arrays import arguments, dtypes
from samebits.arrays.arguments import Interval
from samebits.arrays.finding import find_library
from samebits.arrays.library import Shape
from samebits.graph.numerics import Numerics
from samebits.optim.loss_scale import SCALES, LossScale
from samebits.optim.moments import MOMENT_STORAGES
from samebits.optim.rule import Rule, RuleForm
from samebits.optim.weights import WEIGHT_STORAGES
from samebits.schedules import Schedule
from samebits.schedules._traced import TracedSchedule


class Options(TypedDict, total=False):
    """The keyword arguments that every optimizer takes. `Optimizer` describes them."""

    weights: str
    moments: str
    seed: int
    max_grad_norm: float | None
    loss_scale: LossScale | float | None
    skip_nonfinite: bool | None
    accumulate: int
    overrides: Mapping[str, Mapping[str, Any]] | None
    compiled: bool
    numerics: Numerics


DEFAULTS: Mapping[str, Any] = Options(
    weights="master",
    moments="float32",
    seed=0,
    max_grad_norm=None,
    loss_scale=None,
    skip_nonfinite=None,
    accumulate=1,
    overrides=None,
    compiled=True,
    numerics=Numerics(),
)
STORAGE_OPTIONS = ("weights", "moments")
RUN_OPTIONS = tuple(name for name in DEFAULTS if name not in (*STORAGE_OPTIONS, "overrides"))
"""The options that hold for all leaves alike."""


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Everything that a leaf's kernel is compiled for, except the dtypes."""

    rule: Rule
    form: RuleForm
    weights: str
    moments: str
    size: int
    """How many numbers the kernel takes."""
    schedule: Schedule | None
    """If there is one, the number given as `lr` multiplies its rate."""
    shape: Shape | None = None
    """The shape of the unsharded weight. `fitted` sets it, if the rule depends on it."""

    def plain(self) -> Recipe:
        """The same rule with the storages of a stock optimizer."""
        return dataclasses.replace(self, weights="nearest", moments="float32")


class Scaled(NamedTuple):
    """A schedule times a factor, as `lr`."""

    schedule: Schedule
    factor: Any


class BoundRecipe(NamedTuple):
    """A recipe with the values of its numeric hyperparameters."""

    recipe: Recipe
    numbers: list[Any]


@dataclasses.dataclass(frozen=True)
class StepFlags:
    """The options that kernels are compiled for and all leaves share, such as whether to clip."""

    clips: bool
    unscales: bool
    dynamic_scale: LossScale | None
    skips: bool
    accumulate: int
    numerics: Numerics
    has_blanks: bool = False
    """Whether some gradients may be blanks, so that each leaf's kernel must test for one."""
    split_axes: frozenset[Hashable] = frozenset()
    """Within `shard_map`, the axes along which some leaves are split."""


class RunOptions(NamedTuple):
    """The `RUN_OPTIONS`, checked."""

    flags: StepFlags
    max_grad_norm: Any
    initial_scale: float
    seed: Any
    compiled: bool


Controls, Run, Settings = StepFlags, RunOptions, BoundRecipe  # As pickles of 0.1 name them.


def with_defaults(rule: Rule, given: Mapping[str, Any]) -> dict[str, Any]:
    """All of an optimizer's arguments by name."""
    defaults = {**rule.defaults, **DEFAULTS}
    for name in given.keys() - defaults.keys():
        hint = arguments.suggestion(name, defaults)
        raise TypeError(f"The optimizer takes no argument {name!r}. {hint}")
    return {**defaults, **given}


def bind_recipe(rule: Rule, values: Mapping[str, Any]) -> BoundRecipe:
    """Check the hyperparameters and storages among `values`."""
    schedule = None
    if isinstance(lr := values["lr"], Schedule | Scaled) and not isinstance(lr, TracedSchedule):
        schedule, factor = lr if isinstance(lr, Scaled) else (lr, 1.0)
        values = {**values, "lr": factor}
    form, numbers = rule.split(values)
    weights = arguments.choice("weights", values["weights"], WEIGHT_STORAGES)
    moments = arguments.choice("moments", values["moments"], MOMENT_STORAGES)
    rule.check(values, moments)
    return BoundRecipe(Recipe(rule, form, weights, moments, len(numbers), schedule), numbers)


def run_options(values: Mapping[str, Any]) -> RunOptions:
    """Check the `RUN_OPTIONS` among `values`."""
    limit, scale, skip = values["max_grad_norm"], values["loss_scale"], values["skip_nonfinite"]
    dynamic = scale if isinstance(scale, LossScale) else None
    skips = scale is not None if skip is None else arguments.flag("skip_nonfinite", skip)
    if dynamic and not skips:
        raise ValueError(
            "A dynamic LossScale overflows on purpose now and then, so skip_nonfinite=False would "
            "ruin the weights. Leave skip_nonfinite out, or pass a number as a fixed loss_scale."
        )
    if not isinstance(values["numerics"], Numerics):
        raise TypeError(f"numerics must be a samebits.Numerics, got {values['numerics']!r}.")
    accumulate = arguments.integer("accumulate", values["accumulate"], 1, 2**24)
    flags = StepFlags(
        limit is not None, scale is not None, dynamic, skips, accumulate, values["numerics"]
    )
    limit = math.inf if limit is None else limit
    scale = dynamic.initial if dynamic else 1.0 if scale is None else scale
    return RunOptions(
        flags,
        arguments.hyperparameter("max_grad_norm", limit, Interval(0, math.inf, "(]")),
        arguments.number("loss_scale", scale, SCALES),
        _seed(values["seed"]),
        arguments.flag("compiled", values["compiled"]),
    )


def _seed(seed: Any) -> Any:
    """An integer, or an array that holds one. It stays an array only if it is traced."""
    library = None if isinstance(seed, int) else find_library(seed)
    if library and not seed.shape and dtypes.name_of(seed.dtype) in dtypes.INTEGERS:
        if library.is_traced(seed):
            return seed
        seed = int(seed)
    return arguments.integer("seed", seed, 0, 2**64 - 1)


def check_overrides(rule: Rule, values: Mapping[str, Any]) -> None:
    """Check `values["overrides"]`, before there are any names to match."""
    overrides, allowed = values["overrides"], [*rule.defaults, *STORAGE_OPTIONS]
    if overrides is None:
        return
    if not isinstance(overrides, Mapping) or not all(
        isinstance(pattern, str) and isinstance(changes, Mapping)
        for pattern, changes in overrides.items()
    ):
        example = {"*.bias": {"weight_decay": 0.0}}
        raise TypeError(f"overrides must look like {example}, got {overrides!r}.")
    for pattern, changes in overrides.items():
        for name in changes.keys() - set(allowed):
            hint = arguments.suggestion(name, allowed)
            raise ValueError(f"overrides[{pattern!r}] cannot set {name!r}. {hint}")
        bind_recipe(rule, {**values, **changes})


@functools.lru_cache(maxsize=256)
def _classify(
    patterns: tuple[str, ...], names: tuple[str, ...], bare_names: tuple[str, ...]
) -> tuple[list[tuple[str, ...]], list[int]]:
    """The distinct sets of patterns that a full or bare name matches, and each name's set."""
    kinds: dict[tuple[str, ...], int] = {}
    matched = (
        tuple(p for p in patterns if any(fnmatch.fnmatchcase(name, p) for name in both))
        for both in zip(names, bare_names, strict=True)
    )
    choices = [kinds.setdefault(kind, len(kinds)) for kind in matched]
    return list(kinds), choices


def require_matches(
    patterns: Iterable[str], names: Sequence[str], bare_names: Sequence[str]
) -> None:
    """Raise ValueError for a pattern that matches no name, which is nearly always a slip."""
    for pattern in patterns:
        if names and not any(fnmatch.fnmatchcase(name, pattern) for name in (*names, *bare_names)):
            raise ValueError(
                f"overrides[{pattern!r}] matches no parameter. Correct or remove it; the names "
                f"are {', '.join(map(repr, names[:8]))}{', ...' * (len(names) > 8)}."
            )


def overridden(
    rule: Rule, values: Mapping[str, Any], patterns: Sequence[str], **last: Any
) -> BoundRecipe:
    """The recipe of the leaves that match exactly these patterns of `values["overrides"]`."""
    for pattern in patterns:
        values = {**values, **values["overrides"][pattern]}
    return bind_recipe(rule, {**values, **last} if last else values)


def choose(
    rule: Rule,
    values: Mapping[str, Any],
    names: tuple[str, ...],
    bare_names: tuple[str, ...],
    known: dict[tuple[str, ...], BoundRecipe] | None = None,
    **last: Any,
) -> tuple[list[BoundRecipe], Sequence[int]]:
    """The recipes for the named leaves, and for each leaf the index of its recipe.

    `known` keeps recipes for the next call with the same values. `last` wins over `overrides`.
    """
    known, overrides = {} if known is None else known, tuple(values["overrides"] or ())
    kinds, choices = (
        _classify(overrides, names, bare_names) if overrides else ([()], [0] * len(names))
    )
    for patterns in kinds:
        if patterns not in known:
            known[patterns] = overridden(rule, values, patterns, **last)
    return [known[patterns] for patterns in kinds], choices
