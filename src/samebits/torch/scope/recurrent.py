"""Recurrent layers. Torch's choose a vendor's kernel, and its decompositions leave out dropout."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import linear

from samebits.functions import recurrent
from samebits.torch.scope.tables import LAYERS

_State: TypeAlias = Sequence[Tensor]
_Cell: TypeAlias = Callable[[Tensor, Tensor, _State], _State]
"""Takes the input's and the hidden state's linear projections, and the state. Returns the next."""


def _gru(x: Tensor, h: Tensor, state: _State) -> _State:
    gates = 2 * x.shape[-1] // 3
    both = (x[..., :gates] + h[..., :gates]).chunk(2, -1)
    return [recurrent.gru(*both, x[..., gates:], h[..., gates:], *state, dtype=_kept(x, state))]


def _lstm(x: Tensor, h: Tensor, state: _State) -> Any:
    return recurrent.lstm(*(x + h).chunk(4, -1), state[1], dtype=_kept(x, state))


def _kept(x: Tensor, state: _State) -> torch.dtype:
    """The dtype of the next state. Under autocast, it stays wider than the gates."""
    return torch.promote_types(x.dtype, state[-1].dtype)


_CELLS: dict[str, _Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda x, h, state: [(x + h).tanh()],
    "rnn_relu": lambda x, h, state: [(x + h).relu()],
}


def _one_way(
    cell: _Cell,
    x: Tensor,
    sizes: list[int],
    first: _State,
    backward: bool,
    of_input: Tensor,
    of_state: Tensor,
    input_bias: Tensor | None = None,
    state_bias: Tensor | None = None,
    projection: Tensor | None = None,
) -> tuple[Tensor, _State]:
    """`x` is packed: at each step, its next rows belong to the first `sizes[step]` sequences."""
    if any(len(part) != sizes[0] for part in first):
        raise ValueError(f"The input has {sizes[0]} sequences, but a state has another number.")
    state, outputs, order = first, [], slice(None, None, -1 if backward else 1)
    for step in linear(x, of_input, input_bias).split(sizes)[order]:
        is_whole = len(step) == len(first[0])
        own = state if is_whole else [part[: len(step)] for part in state]
        hidden, *rest = cell(step, linear(own[0], of_state, state_bias), own)
        outputs.append(hidden if projection is None else linear(hidden, projection))
        pairs = zip([outputs[-1], *rest], state, strict=True)
        state = [new if is_whole else torch.cat([new, old[len(new) :]]) for new, old in pairs]
    return torch.cat(outputs[order]), state


def _packed(
    cell: _Cell,
    x: Tensor,
    sizes: list[int],
    first: Any,
    weights: list[Tensor],
    has_bias: bool,
    layers: int,
    dropout: float,
    training: bool,
    two_ways: bool,
) -> tuple[Tensor, ...]:
    first, ways, finals = [first] if isinstance(first, Tensor) else first, 1 + two_ways, []
    count = len(weights) // (layers * ways)
    if cell is _lstm and torch.is_autocast_enabled(x.device.type):  # As the vendors' kernels do.
        first = [part.to(torch.get_autocast_dtype(x.device.type)) for part in first]
    for layer in range(layers):
        x, outputs = torch.dropout(x, dropout, training and layer > 0), []
        for i in range(layer * ways, (layer + 1) * ways):
            own: list[Any] = weights[i * count : (i + 1) * count]
            own = own if has_bias else [*own[:2], None, None, *own[2:]]
            y, last = _one_way(cell, x, sizes, [part[i] for part in first], bool(i % ways), *own)
            outputs.append(y)
            finals.append(last)
        x = torch.cat(outputs, -1)
    return x, *map(torch.stack, zip(*finals, strict=True))


def _layers(cell: _Cell, x: Tensor, *rest: Any) -> Any:
    if x.ndim == 2:
        return _packed(cell, x, rest[0].tolist(), *rest[1:])
    *options, batch_first = rest
    x = x.transpose(0, 1) if batch_first else x
    y, *last = _packed(cell, x.flatten(0, 1), [x.shape[1]] * len(x), *options)
    y = y.unflatten(0, x.shape[:2])
    return y.transpose(0, 1) if batch_first else y, *last


def _step(cell: _Cell, x: Tensor, state: Any, *weights: Tensor) -> Any:
    parts = [state] if isinstance(state, Tensor) else state
    _, last = _one_way(cell, x, [len(x)], parts, False, *weights)
    return last[0] if isinstance(state, Tensor) else tuple(last)


for _name, _cell in _CELLS.items():
    LAYERS[_name] = functools.partial(_layers, _cell)
    LAYERS[f"{_name}_cell"] = functools.partial(_step, _cell)
