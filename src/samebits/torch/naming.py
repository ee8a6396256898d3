"""Gives parameters their names, and keeps each name with its parameter as groups are edited."""

from __future__ import annotations

import itertools
import operator
import re
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from samebits.torch.groups import Group

_PREFIX = re.compile(r"((module|_orig_mod)\.)*")


class Members:
    """The parameters and names that the groups held when last seen.

    Until the optimizer's state refers to the parameters anyway, each is recognised by its
    `__dict__`. A reference would keep its memory alive after a wrapper replaces it, a weak
    reference would make `swap_tensors` fail, and its `id` may be reused by its replacement.
    """

    def __init__(self, model: torch.nn.Module | None) -> None:
        if model is not None and not isinstance(model, torch.nn.Module):
            raise TypeError(f"names must be the model, got a {type(model).__name__}.")
        self._model = None if model is None else weakref.ref(model)
        self.forget()

    def forget(self) -> None:
        """Take the groups as they are when next seen."""
        self._marks: list[object] = []
        self._sizes: list[int] = []
        self._names: list[list[str]] = []
        self.holders: dict[str, object] = {}
        """For each name, the `__dict__` of the last parameter that had it, which may come back."""

    def _in_model(self) -> dict[int, str]:
        """The name of each of the model's parameters, by its `id`."""
        model = self._model() if self._model else None
        return {} if model is None else {id(p): name for name, p in model.named_parameters()}

    def name_group(self, group: Group) -> None:
        """Name a new group's parameters as the model does, unless they bring their own names."""
        if self._model is None or isinstance(params := group["params"], set):  # torch refuses one.
            return
        params = group["params"] = [params] if torch.is_tensor(params) else list(params)
        if all(map(torch.is_tensor, params)):
            names = self._in_model()
            for p in (p for p in params if id(p) not in names):
                raise ValueError(
                    f"A parameter of shape {tuple(p.shape)} is not in the model given as names. "
                    "Pass a model that has them all, or give its group as pairs of name and "
                    "parameter."
                )
            group["param_names"] = [names[id(p)] for p in params]

    def follow(self, groups: Sequence[Group], has_state: bool) -> bool:
        """Bring "param_names" in line with "params". Returns whether anything has changed."""
        params = [group["params"] for group in groups]
        members, sizes = itertools.chain(*params), list(map(len, params))
        marks: list[object] = list(members if has_state else map(vars, members))
        names = [group.get("param_names") for group in groups]
        is_same = sizes == self._sizes and all(map(operator.is_, marks, self._marks))
        is_named = bool(self.holders) or any(x is not None for x in names)
        if is_same and (names == self._names or not is_named):
            return False
        if is_named:
            for group, new in zip(groups, self._renamed(groups), strict=True):
                group["param_names"] = new
                self.holders.update(zip(new, map(vars, group["params"]), strict=True))
        self._marks, self._sizes = marks, sizes
        self._names = [list(group.get("param_names", ())) for group in groups]
        return True

    def _renamed(self, groups: Sequence[Group]) -> list[list[str]]:
        """A new parameter's name is from the model, else its predecessor's, else its position."""
        known = {id(mark): name for name, mark in self.holders.items()}
        known |= zip(map(id, self._marks), itertools.chain(*self._names), strict=False)
        own = self._in_model()
        found = [
            [known.get(id(p)) or known.get(id(vars(p))) or own.get(id(p)) for p in group["params"]]
            for group in groups
        ]
        staying = set(itertools.chain(*found))
        given = [list(group.get("param_names", ())) for group in groups]
        taken, start, result = {*itertools.chain(*given), *known.values()}, 0, []
        # A new name needs the wrapper's prefix too: `bare` strips DDP's only if every name has it.
        prefix = _PREFIX.match(next(itertools.chain(*given, self.holders), ""))[0]  # type: ignore[index]
        for g, old in enumerate(given):
            new: list[Any] = found[g]
            if len(old) == len(new) and old not in self._names:  # The script has named them.
                new = old
            if len(new) < len(old) and None in new:
                raise ValueError(
                    f"Parameter group {g} has {len(new)} params but {len(old)} param_names, and "
                    "some params are new, so their names are not known. Edit both lists."
                )
            for i in (i for i, name in enumerate(new) if name is None):
                positions = (f"{prefix}{n}" for n in itertools.count(start + i))
                is_heir = i < len(old) and old[i] not in staying
                new[i] = old[i] if is_heir else next(x for x in positions if x not in taken)
                taken.add(new[i])
            result.append(new)
            start += len(new)
        return result
