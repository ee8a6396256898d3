"""Our schedules and our plateau behind the protocol of torch's schedulers."""

from __future__ import annotations

import warnings
from typing import Any, SupportsFloat

import numpy as np
import torch
from torch.optim import lr_scheduler

from samebits import schedules
from samebits.arrays import dtypes
from samebits.optim import rates
from samebits.schedules import Schedule
from samebits.schedules._plateau import Plateau
from samebits.torch import groups


class ScheduleLR(lr_scheduler.LRScheduler):
    """Writes a schedule's float32 value into any torch optimizer, once for each `step()`.

    The first group gets that value, and the others keep their ratio to the first. The optimizer's
    and the scheduler's `state_dict` may be loaded in any order. As with a schedule given as `lr`,
    a rate in `overrides` takes the schedule's place.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, schedule: Schedule, last_epoch: int = -1
    ) -> None:
        if not isinstance(schedule, Schedule):
            raise TypeError(f"schedule must come from samebits.schedules, got {schedule!r}.")
        if any(map(groups.schedule_of, getattr(optimizer, "param_groups", ()))):
            raise ValueError(
                "The optimizer already has a schedule as its lr. Use only one of them."
            )
        self.schedule = schedule
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Any]:
        first, *others = map(float, self.base_lrs)
        if first == 0 and any(others):
            raise ValueError(
                "The first group's lr is 0, so the others have no ratio to it. Raise it."
            )
        rate = self.schedule(self.last_epoch, dtype="float32")
        scaled = [rate, *(rates.in_proportion(rate, lr, first) for lr in others)]
        return self._claim([dtypes.rounded(x, "float32") for x in scaled])

    def _claim(self, written: list[float]) -> list[float]:
        """Note the written rate in each group whose `overrides` set an lr, which must ignore it."""
        for group, rate in zip(self.optimizer.param_groups, written, strict=False):
            if groups.overrides_lr(group):
                group[groups.SCHEDULE] = rate
        return written

    def state_dict(self) -> dict[str, Any]:
        present = [float(group["lr"]) for group in self.optimizer.param_groups]
        return super().state_dict() | {"schedule": self.schedule.to_config(), "rates": present}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state: dict[str, Any] = state_dict | {
            "schedule": schedules.from_config(state_dict["schedule"])
        }
        # The constructor wrote the rate of step 0, perhaps over one that was loaded before. The
        # saved rates need not be the schedule's: in a SequentialLR, another may have set them.
        for group, rate in zip(self.optimizer.param_groups, state.pop("rates"), strict=True):
            group["lr"] = group["lr"].fill_(rate) if torch.is_tensor(group["lr"]) else rate
        super().load_state_dict(state)
        if self.last_epoch >= 0:
            self.get_lr()  # For its call of `_claim`.


class ReduceLROnPlateau(lr_scheduler.ReduceLROnPlateau):
    """Replaces torch's, with its arguments, counting and `state_dict`.

    The relative threshold is a share of the best value's magnitude, so that negative metrics
    compare rightly, and NaN and infinities never become the best value.
    """

    def step(self, metrics: SupportsFloat, epoch: int | None = None) -> None:  # type: ignore[override]
        value = float(metrics.detach() if torch.is_tensor(metrics) else metrics)
        if epoch is not None:
            warnings.warn(lr_scheduler.EPOCH_DEPRECATION_WARNING, stacklevel=2)
        rtol, atol = (self.threshold, 0) if self.threshold_mode == "rel" else (0, self.threshold)
        # torch waits one value longer. The scale serves only to show that a reduction is due.
        machine = Plateau(
            0.5, self.patience + 1, rtol, atol, self.cooldown, 1, 0, self.mode, "float64"
        )
        state = machine.init(value_dtype="float64")._replace(
            best_value=np.array(self.best, np.float64),
            plateau_count=np.array(self.num_bad_epochs, np.int32),
            cooldown_count=np.array(self.cooldown_counter, np.int32),
        )
        state = machine.update(state, value)
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self.best = float(state.best_value)
        self.num_bad_epochs, self.cooldown_counter = (
            int(state.plateau_count),
            int(state.cooldown_count),
        )
        if state.scale < 1:
            self._reduce_lr(self.last_epoch)
        present = [group["lr"] for group in self.optimizer.param_groups]
        self._last_lr = [rate.clone() if torch.is_tensor(rate) else rate for rate in present]
