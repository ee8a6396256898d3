"""Our optimizers behind the protocol of `torch.optim.Optimizer`."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT, StateDict

from samebits.arrays import arguments, interrupts
from samebits.arrays.torch import TORCH
from samebits.optim import rates, settings
from samebits.optim.flat import FlatState
from samebits.optim.rule import Rule
from samebits.optim.state import initial_run_state
from samebits.optim.step import check_loss_scale
from samebits.targets import dynamo
from samebits.torch import groups, loading, release, sharding, wrappers
from samebits.torch.groups import RUN_STATE, Group

_GRAD = operator.attrgetter("grad")


class Optimizer(torch.optim.Optimizer):
    """The base of our torch optimizers. A subclass names its `rule`.

    It takes the rule's hyperparameters and the options of `samebits.Optimizer`. A group may set
    its own hyperparameters, `weights`, `moments` and `overrides`. `foreach`, `fused` and
    `capturable` are accepted and change nothing.

    `lr` may be a schedule. It then follows the count of applied steps, and so pauses on a skipped
    one. `get_lr` tells the present rates; a group's "lr" stays at the schedule's peak, and
    lowering it lowers the schedule in proportion.

    With `release_gradients=True` each parameter is stepped during `backward`, and its gradient is
    freed at once. `step` must still follow each `backward`.

    Rounding noise is keyed by a parameter's name if the optimizer was given
    `model.named_parameters()`, and else by its position.
    """

    rule: ClassVar[Rule]

    _is_built = True
    _first_alone: frozenset[str] = frozenset()
    """The options of the run that group 0 has set for itself, and so hands on to no other."""
    _has_released = False
    _overflows: torch.Tensor | None = None
    """What GradScaler has found in the gradients of the step that it is about to ask for."""

    def __init__(self, params: ParamsT, **given: Any) -> None:
        for name in self.rule.defaults.keys() & {*groups.OWN_KEYS, *groups.SWITCHES, "params"}:
            raise TypeError(f"{self.rule.name} takes {name!r}, a key of every group. Rename it.")
        switches = {name: given.pop(name, value) for name, value in groups.SWITCHES.items()}
        values = settings.with_defaults(self.rule, given)
        settings.run_options(values)
        defaults = groups.to_plain(values) | switches | {groups.FORMAT_KEY: groups.FORMAT}
        groups.check_group(self.rule, defaults)
        self._is_built = False
        super().__init__(params, defaults)
        del self._is_built
        groups.require_matches(self.param_groups)
        if wrappers.is_within_zero():
            wrappers.require_no_overview(flatten(self), self.param_groups)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            param_group.update(groups.to_plain(param_group))
            whole = self.defaults | param_group
            if self.param_groups:  # The run's options may have changed since construction.
                first = self.param_groups[0]
                shared = set(settings.RUN_OPTIONS) - self._first_alone - param_group.keys()
                whole |= {k: first[k] for k in (*shared, RUN_STATE)}
            whole.setdefault(groups.FIRST_LR, float(arguments.scalar("lr", whole["lr"])))
            groups.check_group(self.rule, whole)
            run = settings.run_options(groups.run_arguments([*self.param_groups, whole]))
            if not self.param_groups:
                whole[RUN_STATE] = initial_run_state(run, TORCH)
                self._first_alone = frozenset(
                    k for k in settings.RUN_OPTIONS if repr(whole[k]) != repr(self.defaults[k])
                )
            release.check(whole, run)
            param_group.update(whole)
        super().add_param_group(param_group)
        try:
            if self._is_built and param_group["overrides"] != self.defaults["overrides"]:
                groups.require_matches(self.param_groups)
        except ValueError:
            self.param_groups.pop()
            raise
        self._release.watch(self.param_groups)

    @property
    def _release(self) -> release.Release:
        """Made on demand, since no attribute survives pickling."""
        if "_hooks" not in self.__dict__:
            self._hooks = release.Release(self._step_early)
        return self._hooks

    def _step_early(self, group: Group, weight: torch.Tensor, name: str, bare_name: str) -> None:
        """Step one parameter. The scalars of the run advance only in `step`."""
        release.check(group, settings.run_options(groups.run_arguments([group])))
        run_state = {key: x.to(weight.device, copy=True) for key, x in group[RUN_STATE].items()}
        own = {"params": [weight], "param_names": [name], "bare_names": (bare_name,)}
        self._step([group | own | {RUN_STATE: run_state}], may_probe=False)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient, in place. Gradients are only read."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if not torch.compiler.is_dynamo_compiling():
            self._plain_step()
        elif all(map(groups.is_traceable, self.param_groups)) and self._overflows is None:
            self._trace_step()
        else:
            torch.compiler.disable(self._plain_step)()
        return loss

    def _plain_step(self) -> None:
        if self._release.stepped and not self._has_released:
            self._has_released = True
            wrappers.warn_of_clipping()
        self._step(self.param_groups, may_probe=not self._release.stepped)
        self._release.stepped.clear()

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Makes GradScaler call `step` after an overflow too, or a window would lose its phase.

        Nobody else is told so: Lightning would refuse to clip.
        """
        accumulates = self.param_groups[0]["accumulate"] > 1
        self._overflows = wrappers.unscale_for_scaler() if accumulates else None
        return self._overflows is not None

    def _trace_step(self) -> None:
        """The step as Dynamo sees it: one op on all parameters and states."""
        weights = [p for group in self.param_groups for p in group["params"]]
        grads = [p.grad for p in weights]
        _allocate_now(self, tuple(grad is not None for grad in grads))
        states: list[Any] = [self.state[p] if p in self.state else {} for p in weights]  # noqa: SIM401
        keys = [*self.rule.defaults, *settings.DEFAULTS, *groups.OWN_KEYS, "param_names"]
        keys.remove(RUN_STATE)
        plain = [
            {key: group[key] for key in keys if key in group}
            | {"params": [None] * len(group["params"])}
            for group in self.param_groups
        ]
        subject = weights, states, self.param_groups[0][RUN_STATE]
        dynamo.call(_step_in_op, subject, (self.rule, plain, grads), in_place=True)

    def _step(self, param_groups: Sequence[Group], *, may_probe: bool) -> None:
        flat = flatten(self, param_groups)
        grads = list(map(_GRAD, flat.weights))
        if self._overflows is not None:
            grads, self._overflows = wrappers.spoiled(grads, self._overflows), None
            flat.run = flat.run._replace(flags=dataclasses.replace(flat.run.flags, skips=True))
        if all(flat.states):
            flat.step(grads, 1.0, in_place=True)
            return
        new = allocate(flat, [grad is not None for grad in grads])
        is_probe = may_probe and not self.state and wrappers.is_probe(param_groups, grads)
        self.state.update(new)  # Before any weight moves: a state of zeros is a whole one too.
        try:
            if not is_probe:
                flat.step(grads, 1.0, in_place=True)
        except (TypeError, ValueError):  # Bad input must leave no state of the wrong kind behind.
            for weight, state in new.items():
                if not any(int(state[k]) for k in ("step", "grad_count") if k in state):
                    del self.state[weight]
            raise

    def master_params(self) -> list[torch.Tensor]:
        """Copies of the parameters at full precision, in the order of the groups."""
        flat = flatten(self)
        allocate(flat, itertools.repeat(True))
        return flat.masters()

    def load_master_params(
        self, masters: Iterable[torch.Tensor] | Mapping[str, torch.Tensor]
    ) -> None:
        """Set the parameters and their remainders from weights at full precision.

        Args:
            masters: One tensor for each parameter in the order of the groups, or a mapping that
                has each parameter's name, such as the `state_dict` of a float32 model.
        """
        flat = flatten(self)
        if isinstance(masters, Mapping):
            for name in itertools.filterfalse(masters.__contains__, flat.names):
                raise ValueError(
                    f"masters has no entry {name!r}. To match by name, build the optimizer from "
                    "model.named_parameters()."
                )
            masters = [masters[name] for name in flat.names]
        masters = list(masters)
        if len(masters) != len(flat.weights):
            raise ValueError(
                f"Got {len(masters)} master weights for {len(flat.weights)} parameters. Pass one "
                "for each, in the order of the groups."
            )
        new = allocate(flat, itertools.repeat(True))
        with interrupts.held():
            flat.load_masters(masters, in_place=True)
            self.state.update(new)

    def convert(self, *, weights: str | None = None, moments: str | None = None) -> None:
        """Move every group to other storages, in the middle of a run. `overrides` still hold."""
        changes = {k: x for k, x in (("weights", weights), ("moments", moments)) if x is not None}
        whole = flatten(self, [group | changes for group in self.param_groups])
        flat = whole.only([i for i, state in enumerate(whole.states) if state])
        params = list(flat.weights)
        flat.convert()
        with interrupts.held(), torch.no_grad():
            for p, weight in zip(params, flat.weights, strict=True):
                p.copy_(weight)
            self.state.update(zip(params, flat.states, strict=True))
            for group in (self.defaults, *self.param_groups):
                group.update(changes)

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss times the present loss scale, to call `backward` on."""
        wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
        return wide * self.loss_scale.to(loss.device)

    def check(self) -> None:
        """As `samebits.Optimizer.check`. A step on the CPU calls it itself."""
        flat = flatten(self)
        check_loss_scale(flat.run, flat.run_state, flat.names)

    def get_lr(self) -> list[float]:
        """The rate that each group's next step will take, whether or not it has a schedule."""
        return [self._rate(groups.leaf_arguments(group)["lr"]) for group in self.param_groups]

    def _rate(self, lr: Any) -> float:
        if not isinstance(lr, settings.Scaled):
            return float(lr)
        scheduled = float(lr.schedule(self.applied))
        return float(rates.in_proportion(float(lr.factor), scheduled, dtype="float32"))

    def _scalar(self, name: str) -> torch.Tensor:
        scalar: torch.Tensor = self.param_groups[0][RUN_STATE][name]
        return scalar.clone()

    @property
    def applied(self) -> torch.Tensor:
        """How many steps have been applied."""
        return self._scalar("step")

    @property
    def skipped(self) -> torch.Tensor:
        """How many steps were left out because a gradient was not finite."""
        return self._scalar("skipped")

    @property
    def grad_norm(self) -> torch.Tensor:
        """The last norm, unscaled and before clipping. NaN without `max_grad_norm`."""
        return self._scalar("grad_norm")

    @property
    def loss_scale(self) -> torch.Tensor:
        """What `scale` multiplies by."""
        return self._scalar("loss_scale")

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load our own state bit for bit, or convert one of the torch.optim namesake."""
        # As the last hook it sees what the user's hooks have made of the dict.
        with interrupts.held(), self.register_load_state_dict_pre_hook(_restore):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for key, value in self.state.items():
            if isinstance(value, _Sealed):
                self.state[key] = value.state
        self._release.watch(self.param_groups)


def flatten(optimizer: Optimizer, param_groups: Sequence[Group] | None = None) -> FlatState:
    """The present parameters and states. Nothing is cached: wrappers swap both at will."""
    param_groups, state = param_groups or optimizer.param_groups, optimizer.state
    weights = list(itertools.chain.from_iterable(group["params"] for group in param_groups))
    if len(state) == len(weights) and all(map(operator.is_, state, weights)):
        states = list(state.values())  # A tensor's hash is a call of Python.
    else:
        states = list(map(state.get, weights, itertools.repeat({})))
    run_state = param_groups[0][RUN_STATE]
    if weights and run_state["step"].device != weights[0].device and not weights[0].is_meta:
        run_state.update({k: x.to(weights[0].device) for k, x in run_state.items()})
    return groups.flatten(optimizer.rule, param_groups, weights, states, run_state)


def allocate(flat: FlatState, wanted: Iterable[bool]) -> dict[torch.Tensor, Any]:
    """Give the wanted parameters a state in `flat` if they have none, and return those."""
    new = {}
    for i in itertools.compress(range(len(flat.weights)), wanted):
        if not flat.states[i]:
            sharding.refuse_flattened(flat.weights[i], flat.names[i])
            new[flat.weights[i]] = flat.states[i] = flat.initial_state(i)
    return new


@torch.compiler.assume_constant_result
def _allocate_now(optimizer: Optimizer, wanted: tuple[bool, ...]) -> bool:
    """Makes states while Dynamo traces, not in the graph, so that the first graph serves always."""
    optimizer.state.update(allocate(flatten(optimizer), wanted))
    return True


def _step_in_op(subject: Any, rest: Any) -> None:
    rule, plain, grads = rest
    groups.flatten(rule, plain, *subject).step(grads, 1.0, in_place=True)


@dataclasses.dataclass
class _Sealed:
    """Hides a state from torch's loader, which would cast every tensor to its weight's dtype."""

    state: dict[str, torch.Tensor]


def _restore(optimizer: Any, saved: StateDict) -> StateDict:
    param_groups, states = loading.restore(optimizer.rule, optimizer.param_groups, saved)
    return {"param_groups": param_groups, "state": {k: _Sealed(x) for k, x in states.items()}}
