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
from samebits.torch import sharded, sharding
from samebits.torch.optimizer import Optimizer

FORMAT = 1
_SAVED_OPTIONS = ("decay", "weights", "dtype", "seed")
Tensors = dict[str, torch.Tensor]


class EMA:
    """An exponential moving average of a model's parameters. It starts from their values.

    A frozen parameter has no average. It gets one at the first `update` that finds it trainable.

    Args:
        model: A plain, compiled, DDP or FSDP2 model. Make the average after wrapping or moving it.
        decay: The share of the old average in the new one, from 0 to 1.
        optimizer: The optimizer of ours that steps the model, or several. With it the average
            follows the master weights, not their halves.
        use_buffers: Average the floating buffers too, such as the statistics of a batch norm.
        weights: How a half-precision average is kept; see `samebits.Optimizer`.
        dtype: That of the averages, if not the parameters'.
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
        self._options = AverageOptions.checked(decay, weights, dtype, seed, compiled)
        self._run_state = initial_run_state(self._options.run, TORCH)
        self._averages: Tensors = {}
        self._states: dict[str, LeafState] = {}
        self._is_swapped = False
        self._start(self._tensors())

    @property
    def updates(self) -> torch.Tensor:
        """How many updates there have been."""
        return self._run_state["step"].clone()  # type: ignore[no-any-return]

    @torch.compiler.disable
    def update(self, decay: Any = None) -> None:
        """Move the average toward the weights. A `decay` holds for this update alone."""
        self._require_own_weights("update")
        decay, tensors = self._options.decay_or(decay), self._tensors()
        self._start(tensors)
        self._follow(self._flat(self._averages, self._states), tensors, decay)

    def master_params(self) -> Tensors:
        """Copies of the averages at full precision, by name."""
        flat = self._flat(self._averages, self._states)
        return dict(zip(flat.names, flat.masters(), strict=True))

    @contextlib.contextmanager
    def swapped(self) -> Iterator[None]:
        """Within this block the model holds the averages. Its own weights wait in a copy."""
        self._require_own_weights("swap again")
        tensors = self._tensors()
        own = {name: tensors[name].detach().clone() for name in self._averages}
        is_same = all(own[name].dtype == x.dtype for name, x in self._averages.items())
        averages = self._averages if is_same else self.master_params()
        held = {id(tensors[name]) for name in own}

        def refuse(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            if any(id(p) in held for group in optimizer.param_groups for p in group["params"]):
                self._require_own_weights("step")

        with register_optimizer_step_pre_hook(refuse):
            try:
                self._put(averages, is_swapped=True)
                yield
            finally:
                self._put(own, is_swapped=False)

    def state_dict(self) -> dict[str, Any]:
        """The options as plain data, and the average's own tensors, by name."""
        options = dataclasses.replace(self._options, decay=float(self._options.decay))
        return {
            "samebits_format": FORMAT,
            **{name: getattr(options, name) for name in _SAVED_OPTIONS},
            "run_state": dict(self._run_state),
            "average": dict(self._averages),
            "state": {name: dict(state) for name, state in self._states.items()},
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take on saved options and averages, bit for bit, whatever dtype the model has now."""
        for key in sorted(self.state_dict().keys() - state_dict.keys()):
            raise ValueError(f"The state has no {key!r}. Pass what EMA.state_dict returned.")
        if (version := state_dict["samebits_format"]) > FORMAT:
            raise ValueError(
                f"The state has format {version}, newer than {FORMAT}. Upgrade samebits."
            )
        saved = {name: state_dict[name] for name in _SAVED_OPTIONS}
        options = AverageOptions.checked(**saved, compiled=self._options.compiled)
        tensors, averages = self._tensors(), Tensors()
        for name, x in state_dict["average"].items():
            if name not in tensors:
                hint = arguments.suggestion(name, tensors)
                raise ValueError(f"The state has an average of {name!r}, but not the model. {hint}")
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

    def _tensors(self) -> Tensors:
        """The model's, by their bare names. FSDP2 may be showing copies in their place."""
        if fsdp := imported("torch.distributed.fsdp"):
            for module in self._model.modules():
                if isinstance(module, fsdp.FSDPModule):
                    module.reshard()
        found: Tensors = dict(self._model.named_parameters())
        if self._use_buffers:
            found |= {k: x for k, x in self._model.named_buffers() if x.is_floating_point()}
        return dict(zip(names.bare(tuple(found)), found.values(), strict=True))

    def _start(self, tensors: Tensors) -> None:
        """Give an average to each tensor that needs one and has none."""
        averages = {}
        for name in filter(lambda name: name not in self._averages, tensors):
            if (x := tensors[name]).requires_grad or not isinstance(x, torch.nn.Parameter):
                sharding.refuse_flattened(x, name)
                averages[name] = torch.zeros_like(x, dtype=TORCH.dtype(self._options.dtype_for(x)))
        if averages:
            self._follow(flat := self._flat(averages, None), tensors, None)
            with interrupts.held():
                self._averages |= averages
                self._states |= zip(flat.names, flat.states, strict=True)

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
        for name in sorted(set(flat.names) - tensors.keys()):
            raise ValueError(f"The model no longer has {name!r}. Make a new EMA for it.")
        weights = [tensors[name] for name in flat.names]
        kept = {id(p): state for x in self._optimizers for p, state in x.state.items()}
        follow(flat, weights, [kept.get(id(p), {}) for p in weights], decay, in_place=True)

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


def _ours(given: Any) -> list[Optimizer]:
    """Some optimizers, without the wrappers of Accelerate or Lightning."""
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
