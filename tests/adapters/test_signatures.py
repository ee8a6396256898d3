"""A rule's torch class takes the arguments of its function, and both pass them to the formula."""

import inspect

import pytest
import torch

import samebits as sb
import samebits.torch


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam", "AdamW", "Lion", "RMSprop"])
def test_each_argument_has_one_default_and_reaches_the_rule_under_its_name(name):
    function, kind = getattr(sb, name.lower()), getattr(samebits.torch, name)
    *ours, _ = inspect.signature(function).parameters.values()
    _, *theirs, _ = inspect.signature(kind).parameters.values()
    assert [(p.name, p.kind, p.default) for p in ours] == [
        (p.name, p.kind, p.default) for p in theirs
    ]
    for p in ours:
        other = {bool: not p.default, tuple: (0.25, 0.5)}.get(type(p.default), 0.125)
        given = {p.name: other}
        if p.name == "nesterov":
            given["momentum"] = 0.5
        group = kind([torch.ones(1)], **given).param_groups[0]
        wanted = {**function().arguments, **given}
        for key in kind.rule.defaults:
            assert function(**given).arguments[key] == group[key] == wanted[key], (p.name, key)
