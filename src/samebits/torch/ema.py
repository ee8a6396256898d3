"""A moving average of a model's weights."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from samebits.arrays import arguments, interrupts
from samebits.arrays.modules import imported
from samebits.arrays.torch import TORCH
from samebits.optim import names
from samebits.optim.averaging import AverageOptions, follow
from samebits.optim.flat import FlatState
from samebits.optim.state import LeafState, initial_run_state, spec_of
from samebits.optim.weights import REMAINDERS
from samebits.torch import entries, release, sharded, sharding
from samebits.torch.groups import FORMAT_KEY, require_format
from samebits.torch.optimizer import Optimizer

FORMAT = 1
_SAVED_OPTIONS = ("decay", "weights", "dtype", "seed")
_KEYS = (FORMAT_KEY, "names", *_SAVED_OPTIONS, "run_state", "average", "state")
Tensors = dict[str, torch.Tensor]


class EMA:
    """An exponential moving average of a model's parameters.

    As in torch, it starts from the weights that the first `update` finds. Until then it is whatever
    the model holds. A frozen parameter has no average, and gets one once it is found trainable.

    Args:
        model: A plain, compiled, DDP or FSDP2 model.
        decay: The share of the old average in the new one, from 0 to 1.
        optimizer: The optimizer of ours that steps the model, or several. With it the average
            follows the master weights, not the rounded parameters.
        use_buffers: Average the floating buffers too, such as the statistics of a batch norm.
        weights: How a half-precision average is kept; see `samebits.Optimizer`.
        dtype: The dtype of the real averages. By default, each parameter's own.
        seed: The seed of the rounding noise.
        compiled: Run a fused kernel. False runs one operation at a time, to the same bits.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        decay: Any = 0.999,
        *,
        optimizer: Optimizer | Iterable[Optimizer] | None = None,
        use_buffers: bool = False,
        weights: str = "master",
        dtype: Any = None,
        seed: int = 0,
        compiled: bool = True,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(
                f"model must be a torch.nn.Module, got a {type(model).__name__}. Pass the model "
                "itself, or put its tensors in a torch.nn.ParameterList."
            )
        self._model, self._optimizers = model, _ours(optimizer)
        self._use_buffers = arguments.flag("use_buffers", use_buffers)
        self._options = AverageOptions.checked(_number(decay), weights, dtype, seed, compiled)
        self._run_state = initial_run_state(self._options.run, TORCH)
        self._averages: Tensors = {}
        self._states: dict[str, LeafState] = {}
        self._has_begun = self._is_swapped = False

    @property
    def decay(self) -> Any:
        """The decay of later updates. It can be assigned."""
        return self._options.decay

    @decay.setter
    def decay(self, decay: Any) -> None:
        self._options = dataclasses.replace(self._options, decay=self._options.decay_or(decay))

    @property
    def updates(self) -> torch.Tensor:
        """How many updates there have been."""
        return self._run_state["step"].clone()  # type: ignore[no-any-return]

    @torch.compiler.disable
    def update(self, decay: Any = None) -> None:
        """Move the average toward the weights. A `decay` holds for this update alone."""
        self._require_own_weights("update")
        decay, tensors = self._options.decay_or(_number(decay)), self._started()
        if not self._has_begun:
            self._require_training(tensors)
        self._has_begun = True
        self._follow(self._flat(self._averages, self._states), tensors, decay)

    def master_params(self) -> Tensors:
        """Copies of the averages at full precision, by name."""
        self._started()
        flat = self._flat(self._averages, self._states)
        return dict(zip(flat.names, flat.masters(), strict=True))

    @contextlib.contextmanager
    def swapped(self) -> Iterator[None]:
        """Within this block the model holds the averages. Its own weights wait in a copy."""
        self._require_own_weights("swap again")
        tensors = self._started()
        own = {name: tensors[name].detach().clone() for name in self._averages}
        is_same = all(own[name].dtype == x.dtype for name, x in self._averages.items())
        averages = self._averages if is_same else self.master_params()
        held = {id(tensors[name]) for name in own}

        def refuse(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            if any(id(p) in held for group in optimizer.param_groups for p in group["params"]):
                self._require_own_weights("step")

        with contextlib.ExitStack() as hooks:
            hooks.enter_context(register_optimizer_step_pre_hook(refuse))
            for p in filter(release.is_released, map(tensors.__getitem__, own)):
                hooks.enter_context(
                    release.before_step(p, lambda: self._require_own_weights("step"))
                )
            try:
                self._put(averages, is_swapped=True)
                yield
            finally:
                self._put(own, is_swapped=False)

    def state_dict(self) -> dict[str, Any]:
        """The options as plain data, and the average's own tensors, by name."""
        self._started()
        options = dataclasses.replace(self._options, decay=float(self._options.decay))
        return {
            FORMAT_KEY: FORMAT,
            "names": list(self._averages),  # A loader that fills a fresh dict would skip some.
            **{name: getattr(options, name) for name in _SAVED_OPTIONS},
            "run_state": dict(self._run_state),
            "average": dict(self._averages),
            "state": {name: dict(state) for name, state in self._states.items()},
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take on saved options and averages, bit for bit, whatever dtype the model has now."""
        for key in (key for key in _KEYS if key not in state_dict):
            raise ValueError(f"The state has no {key!r}. Pass what EMA.state_dict returned.")
        require_format(state_dict[FORMAT_KEY], FORMAT)
        saved = {name: state_dict[name] for name in _SAVED_OPTIONS}
        options = AverageOptions.checked(**saved, compiled=self._options.compiled)
        tensors, averages = self._tensors(), Tensors()
        for name in state_dict["names"]:
            if name not in tensors or (x := state_dict["average"].get(name)) is None:
                raise ValueError(
                    f"An average of {name!r} was saved, but this one has none. Give it the model, "
                    "with the parameters unfrozen, and the use_buffers of the one that was saved."
                )
            averages[name] = torch.zeros_like(tensors[name], dtype=x.dtype)
        flat = self._flat(averages, None, options)
        run_state = {slot: x.clone() for slot, x in self._run_state.items()}
        states = dict(zip(flat.names, flat.states, strict=True))
        _fill(averages, state_dict["average"], "The average")
        _fill(run_state, state_dict["run_state"], "The run's state")
        for name, state in states.items():
            _fill(state, state_dict["state"].get(name, {}), f"The state of {name!r}")
        with interrupts.held():
            self._options, self._run_state = options, run_state
            self._averages, self._states = averages, states
            self._has_begun = bool(run_state["step"])

    def _tensors(self) -> Tensors:
        """The model's tensors by bare name. Reshards FSDP2, which may hold gathered copies."""
        if fsdp := imported("torch.distributed.fsdp"):
            for module in self._model.modules():
                if isinstance(module, fsdp.FSDPModule):
                    module.reshard()
        found: Tensors = dict(self._model.named_parameters())
        if self._use_buffers:
            found |= {k: x for k, x in self._model.named_buffers() if x.is_floating_point()}
        return dict(zip(names.bare(tuple(found)), found.values(), strict=True))

    def _started(self) -> Tensors:
        """Start an average for each tensor that needs one, and return the model's tensors."""
        tensors, averages = self._tensors(), {}
        if not (self._has_begun or self._is_swapped):
            self._averages, self._states = {}, {}
        for name, x in self._averages.items():
            if name not in tensors or tensors[name].shape != x.shape:
                raise ValueError(
                    f"The model no longer has a {name!r} of shape {tuple(x.shape)}. Make a new EMA."
                )
        for name in filter(lambda name: name not in self._averages, tensors):
            if (x := tensors[name]).requires_grad or not isinstance(x, torch.nn.Parameter):
                sharding.refuse_flattened(x, name)
                averages[name] = torch.zeros_like(x, dtype=TORCH.dtype(self._options.dtype_for(x)))
        if averages:
            self._follow(flat := self._flat(averages, None), tensors, None)
            with interrupts.held():
                self._averages |= averages
                self._states |= zip(flat.names, flat.states, strict=True)
        return tensors

    def _require_training(self, tensors: Tensors) -> None:
        """Raise if no averaged parameter is trained, as when the model is a copy."""
        own = {id(tensors[name]) for name in self._averages}
        stepped = {id(p) for x in self._optimizers for g in x.param_groups for p in g["params"]}
        if not own or (stepped and own.isdisjoint(stepped)):
            raise ValueError(
                f"No parameter of the model {'is stepped by the optimizer' if own else 'trains'}. "
                "Give EMA the model that is trained, not a copy: `swapped()` shows the average."
            )

    def _flat(
        self,
        averages: Tensors,
        states: Mapping[str, LeafState] | None,
        options: AverageOptions | None = None,
    ) -> FlatState:
        """Some averages with their states, or with new ones."""
        options, labels, weights = options or self._options, tuple(averages), [*averages.values()]
        if weights and self._run_state["step"].device != weights[0].device:
            self._run_state = {k: x.to(weights[0].device) for k, x in self._run_state.items()}
        recipes = options.run, [options.recipe], [0] * len(labels)
        flat = sharded.flat_type(weights)(*recipes, labels, labels, weights, [], self._run_state)
        flat.states = (
            [*states.values()] if states else [*map(flat.initial_state, range(len(labels)))]
        )
        return flat

    def _follow(self, flat: FlatState, tensors: Tensors, decay: Any) -> None:
        weights = [tensors[name] for name in flat.names]
        kept = {id(p): state for x in self._optimizers for p, state in x.state.items()}
        follow(
            flat,
            weights,
            [_remainder(p, kept.get(id(p), {})) for p in weights],
            decay,
            in_place=True,
        )

    def _put(self, values: Tensors, *, is_swapped: bool) -> None:
        tensors = self._tensors()
        with interrupts.held():
            self._is_swapped = is_swapped
            for name, x in values.items():
                sharding.assign(tensors[name].detach(), x, f"The parameter {name!r}")

    def _require_own_weights(self, action: str) -> None:
        if self._is_swapped:
            raise RuntimeError(
                f"Cannot {action} while the model holds its average. Leave `swapped()` first."
            )


def _remainder(p: torch.Tensor, state: Mapping[str, Any]) -> Tensors:
    """The remainder in an optimizer's state, unless it no longer fits the weight's dtype."""
    keys = state.keys() & REMAINDERS.keys()
    return {key: state[key] for key in keys if p.dtype in entries.halves_with(key, state[key])}


def _number(decay: Any) -> Any:
    if isinstance(decay, torch.nn.Module | torch.optim.Optimizer):
        raise TypeError(
            f"decay must be a number, got a {type(decay).__name__}. Write "
            "EMA(model, decay, optimizer=optimizer), and then update() with no model."
        )
    return decay


def _ours(given: Any) -> list[Optimizer]:
    """The given optimizers as a list, without the wrappers of Accelerate or Lightning."""
    found = [] if given is None else list(given) if isinstance(given, Iterable) else [given]
    found = [getattr(x, "optimizer", x) for x in found]
    for other in (x for x in found if not isinstance(x, Optimizer)):
        raise TypeError(
            f"optimizer must be one of samebits.torch, got a {type(other).__name__}. Leave it "
            "out: the average then follows the weights that the model holds."
        )
    return found


def _fill(own: Tensors, saved: Mapping[str, Any], label: str) -> None:
    """Copy saved tensors into new ones, which must be of just their names, dtypes and shapes."""
    for key in sorted(own.keys() | saved.keys()):
        ours, theirs = (str(spec_of(x[key])) if key in x else "missing" for x in (own, saved))
        if ours != theirs:
            raise ValueError(
                f"{label} has {key!r} as {theirs}, but it should be {ours}. Load the whole state, "
                "into the model that it was saved for."
            )
        sharding.assign(own[key], saved[key], f"{label} {key!r}")
