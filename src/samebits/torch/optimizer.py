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
from samebits.torch import (
    compiling,
    configs,
    entries,
    groups,
    loading,
    naming,
    release,
    rows,
    stepping,
    wrappers,
)
from samebits.torch.groups import RUN_STATE, Group
from samebits.torch.mending import Mended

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
    `model.named_parameters()`, and else by its position. Where a trainer passes the parameters
    without names, `names=model` looks them up.
    """

    rule: ClassVar[Rule]

    _is_built = True
    _first_alone: frozenset[str] = frozenset()
    """The run options in which group 0 differs from `defaults`. New groups do not inherit them."""
    _last_seen: Sequence[Group] = ()
    """Group 0, so that the run goes on if a script replaces all the groups."""
    _has_released = False
    _overflows: torch.Tensor | None = None
    """What GradScaler has found in the gradients of the step that it is about to ask for."""

    def __init__(self, params: ParamsT, **given: Any) -> None:
        for name in self.rule.defaults.keys() & {*groups.OWN_KEYS, *groups.SWITCHES, "params"}:
            raise TypeError(f"{self.rule.name} takes {name!r}, a key of every group. Rename it.")
        self._attach(None if "names" in self.rule.defaults else given.pop("names", None))
        switches = {name: given.pop(name, value) for name, value in groups.SWITCHES.items()}
        values = groups.to_plain(settings.with_defaults(self.rule, given))
        settings.run_options(groups.run_arguments([values]))
        defaults = values | switches | {groups.FORMAT_KEY: groups.FORMAT}
        groups.check_group(self.rule, defaults)
        self._is_built = False
        if isinstance(params, Sequence):
            params = list(map(configs.resolved_group, params))
        super().__init__(params, defaults)
        del self._is_built
        groups.require_matches(self.param_groups)
        groups.check_shapes(self.rule, self.param_groups, 0)
        if wrappers.is_within_zero():
            wrappers.require_no_overview(self._flatten(), self.param_groups)
        self._watch()

    def _attach(self, model: torch.nn.Module | None) -> None:
        """Make the attributes that do not survive pickling."""
        self._members = naming.Members(model)
        self._release = release.Release(self._step_early)
        self._stepper = stepping.Stepper()

    def add_param_group(self, param_group: Group) -> None:
        if not self.param_groups:  # A new run begins.
            self._members.forget()
        elif self._is_built:
            self._follow_groups()
        param_group = configs.resolved_group(param_group)
        if isinstance(param_group, dict):
            self._members.name_group(param_group)
            self._complete(param_group, self.param_groups)
        super().add_param_group(param_group)
        if not self._is_built:
            return
        try:
            if param_group["overrides"] != self.defaults["overrides"]:
                groups.require_matches(self.param_groups)
            groups.check_shapes(self.rule, self.param_groups, len(self.param_groups) - 1)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        self._watch()

    def _complete(self, group: Group, others: Sequence[Group]) -> None:
        """Check a new group, and fill in what it leaves to the optimizer."""
        whole = self.defaults | groups.to_plain(group)
        if others:  # The run's options may have changed since construction.
            shared = set(settings.RUN_OPTIONS) - self._first_alone - group.keys()
            whole |= {k: others[0][k] for k in (*shared, RUN_STATE)}
        whole.setdefault(groups.FIRST_LR, float(arguments.scalar("lr", whole["lr"])))
        groups.check_group(self.rule, whole)
        run = settings.run_options(groups.run_arguments([*others, whole]))
        if not others:
            whole[RUN_STATE] = initial_run_state(run, TORCH)
            self._first_alone = frozenset(
                k for k in settings.RUN_OPTIONS if repr(whole[k]) != repr(self.defaults[k])
            )
        release.check(whole, run)
        group.update(whole)

    def _follow_groups(self) -> None:
        """Catch up with a script that has edited the lists of groups or of parameters itself."""
        is_named, releases = bool(self._members.holders), False
        for group in self.param_groups:
            if RUN_STATE not in group:
                others = [x for x in self.param_groups if RUN_STATE in x]
                self._complete(group, others or self._last_seen)
            is_named = is_named or "param_names" in group
            releases = releases or group["release_gradients"]
        self._last_seen = self.param_groups[:1] or self._last_seen
        if not (is_named or releases):
            return
        if self._members.follow(self.param_groups, bool(self.state)) and releases:
            self._release.watch(self.param_groups)

    def _watch(self) -> None:
        """Take the parameters over from any older optimizer that releases their gradients."""
        self._follow_groups()
        self._release.watch(self.param_groups)

    def _flatten(self, param_groups: Sequence[Group] | None = None) -> FlatState:
        """The present parameters and states. Nothing is cached: wrappers swap both at will."""
        if param_groups is None:
            self._follow_groups()
        param_groups, state = param_groups or self.param_groups, self.state
        weights = list(itertools.chain.from_iterable(group["params"] for group in param_groups))
        if len(state) == len(weights) and all(map(operator.is_, state, weights)):
            states = list(state.values())  # Hashing each tensor would run Python code.
        else:
            states = list(map(state.get, weights, itertools.repeat({})))
        run_state = param_groups[0][RUN_STATE]
        if weights and run_state["step"].device != weights[0].device and not weights[0].is_meta:
            run_state.update({k: x.to(weights[0].device) for k, x in run_state.items()})
        return groups.flatten(self.rule, param_groups, weights, states, run_state)

    def _step_early(self, group: Group, weight: torch.Tensor, name: str, bare_name: str) -> None:
        """Step one parameter. The scalars of the run advance only in `step`."""
        release.check(group, settings.run_options(groups.run_arguments([group])))
        run_state = {key: x.to(weight.device, copy=True) for key, x in group[RUN_STATE].items()}
        own = {"params": [weight], "param_names": [name], "bare_names": (bare_name,)}
        self._step(self._flatten([group | own | {RUN_STATE: run_state}]), may_probe=False)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient, in place. Gradients are only read."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if not torch.compiler.is_dynamo_compiling():
            self._plain_step()
        elif compiling.is_traceable(self) and self._overflows is None:
            compiling.trace_step(self)
        else:
            torch.compiler.disable(self._plain_step)()
        return loss

    def _plain_step(self) -> None:
        if self._release.stepped and not self._has_released:
            self._has_released = True
            wrappers.warn_of_clipping()
        self._step(self._flatten(), may_probe=not self._release.stepped)
        self._release.stepped.clear()

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Makes GradScaler call `step` after an overflow too, so that `accumulate` counts the call.

        It is True only when GradScaler asks, since Lightning would otherwise refuse to clip.
        """
        accumulates = self.param_groups[0]["accumulate"] > 1
        self._overflows = wrappers.unscale_for_scaler() if accumulates else None
        return self._overflows is not None

    def _step(self, flat: FlatState, *, may_probe: bool) -> None:
        grads = list(map(_GRAD, flat.weights))
        if self._overflows is not None:
            grads, self._overflows = wrappers.spoiled(grads, self._overflows), None
            flat.run = flat.run._replace(flags=dataclasses.replace(flat.run.flags, skips=True))

        def is_probe() -> bool:
            return may_probe and wrappers.is_probe(self.param_groups, grads)

        self._stepper.step(flat, grads, self.state, is_probe)

    def moments(self, param: torch.Tensor) -> dict[str, torch.Tensor]:
        """Copies of a parameter's moments under torch's names, whatever their storage.

        They are float32, or as wide as the parameter. To change one, assign it to `state[param]`.
        """
        return rows.moments_of(self._alone(param).flat)

    def resize_rows(
        self, param: torch.Tensor, *, keep: Any = None, append: torch.Tensor | None = None
    ) -> torch.nn.Parameter:
        """Replace a parameter by one with other rows, and return that, to put in the model.

        Each row that is kept has its remainder and its moments. A new row has zeros.

        Args:
            param: One of the optimizer's parameters. It is left as it is.
            keep: A mask, a slice or indices for the first axis. By default all rows are kept.
            append: Rows to add after those.
        """
        mended = self._alone(param)
        foreign = entries.foreign(one := mended.flat, 0, mended.others[0])
        rows.resize(one, keep, append)
        new = torch.nn.Parameter(one.weights[0], param.requires_grad)
        if param.grad_dtype != param.dtype:
            new.grad_dtype = param.grad_dtype
        with interrupts.held():
            for group in self.param_groups:
                group["params"][:] = [new if p is param else p for p in group["params"]]
            if self.state.pop(param, None):
                self.state[new] = one.states[0] | foreign
            self._follow_groups()
        return new

    def _alone(self, param: torch.Tensor) -> Mended:
        flat = self._flatten()
        for i in (i for i, p in enumerate(flat.weights) if p is param):
            return Mended(flat.only([i]))
        raise ValueError("param must be a tensor in one of this optimizer's param_groups.")

    def master_params(self) -> list[torch.Tensor]:
        """Copies of the parameters at full precision, in the order of the groups."""
        flat = Mended(self._flatten()).flat
        stepping.allocate(flat, itertools.repeat(True))
        return flat.masters()

    def load_master_params(
        self, masters: Iterable[torch.Tensor] | Mapping[str, torch.Tensor]
    ) -> None:
        """Set the parameters and their remainders from weights at full precision.

        Args:
            masters: One tensor for each parameter in the order of the groups, or a mapping that
                has each parameter's name, such as the `state_dict` of a float32 model.
        """
        mended = Mended(self._flatten())
        flat = mended.flat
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
        new = stepping.allocate(flat, itertools.repeat(True))
        with interrupts.held(), mended.kept_in(self.state):
            flat.load_masters(masters, in_place=True)
            stepping.add(self.state, new)

    def convert(self, *, weights: str | None = None, moments: str | None = None) -> None:
        """Move every group to other storages, in the middle of a run. `overrides` still hold."""
        changes = {k: x for k, x in (("weights", weights), ("moments", moments)) if x is not None}
        self._follow_groups()
        whole = self._flatten([group | changes for group in self.param_groups])
        mended = Mended(whole, packs=False)
        mended.changed = held = [i for i, state in enumerate(mended.flat.states) if state]
        flat = mended.flat.only(held)
        flat.convert()
        for i, weight, state in zip(held, flat.weights, flat.states, strict=True):
            mended.flat.weights[i], mended.flat.states[i] = weight, state
        with mended.kept_in(self.state):
            for group in (self.defaults, *self.param_groups):
                group.update(changes)

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss times the present loss scale, to call `backward` on."""
        wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
        return wide * self.loss_scale.to(loss.device)

    def check(self) -> None:
        """As `samebits.Optimizer.check`. A step on the CPU calls it itself."""
        flat = self._flatten()
        check_loss_scale(flat.run, flat.run_state, flat.names)

    def get_lr(self) -> list[float]:
        """The rate that each group's next step will take, whether or not it has a schedule."""
        self._follow_groups()
        plain = map(groups.to_plain, self.param_groups)
        return [self._rate(groups.leaf_arguments(group)["lr"]) for group in plain]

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
        """The last global norm, unscaled and before clipping. NaN without `max_grad_norm`."""
        return self._scalar("grad_norm")

    @property
    def loss_scale(self) -> torch.Tensor:
        """What `scale` multiplies by."""
        return self._scalar("loss_scale")

    def state_dict(self) -> StateDict:
        """As in torch. The arguments in its groups are plain data, whatever they were given as."""
        self._follow_groups()
        with self.register_state_dict_post_hook(_save, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load our own state bit for bit, or convert one of the torch.optim namesake."""
        self._follow_groups()
        # As the last hook it sees what the user's hooks have made of the dict.
        with interrupts.held(), self.register_load_state_dict_pre_hook(_restore):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._follow_groups()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for key, value in self.state.items():
            if isinstance(value, _Sealed):
                self.state[key] = value.state
        if not hasattr(self, "_members"):
            self._attach(None)
        self._members.forget()  # The names that were loaded are the right ones.
        self._watch()


@dataclasses.dataclass
class _Sealed:
    """Hides a state from torch's loader, which would cast every tensor to its weight's dtype."""

    state: Any


def _save(optimizer: Any, saved: StateDict) -> None:
    saved["param_groups"] = [groups.to_saved(optimizer.rule, x) for x in saved["param_groups"]]


def _restore(optimizer: Any, saved: StateDict) -> StateDict:
    param_groups, states = loading.restore(optimizer.rule, optimizer.param_groups, saved)
    return {"param_groups": param_groups, "state": {k: _Sealed(x) for k, x in states.items()}}
