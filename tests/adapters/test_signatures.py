"""A rule's torch class takes the arguments of its function, and both pass them to the formula."""

import inspect

import pytest
import torch

import samebits as sb
import samebits.torch

from support import RULES

OTHERS = {"ns_steps": 3, "adjust_lr_fn": "match_rms_adamw", "algorithm": "auto", "d": 2.0}
OTHERS |= {"beta2_decay": -0.5, "ns_coefficients": (1.0, 2.0, 3.0)}


@pytest.mark.parametrize("name", [x for x in samebits.torch.__all__ if x.lower() in RULES])
def test_each_argument_has_one_default_and_reaches_the_rule_under_its_name(name):
    function, kind = getattr(sb, name.lower()), getattr(samebits.torch, name)
    *ours, _ = inspect.signature(function).parameters.values()
    _, *theirs, _ = inspect.signature(kind).parameters.values()
    assert [(p.name, p.kind, p.default) for p in ours] == [
        (p.name, p.kind, p.default) for p in theirs
    ]
    for p in ours:
        other = {bool: not p.default, tuple: (0.25, 0.5)}.get(type(p.default), 0.125)
        given = {p.name: OTHERS.get(p.name, other)}
        if p.name == "nesterov":
            given["momentum"] = 0.5
        group = kind([torch.ones(1, 1)], **given).param_groups[0]
        wanted = {**function().arguments, **given}
        for key in kind.rule.defaults:
            assert function(**given).arguments[key] == group[key] == wanted[key], (p.name, key)
