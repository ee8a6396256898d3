"""Precision policies, and the layers that follow one."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec

from samebits.arrays import arguments, dtypes
from samebits.arrays.library import Array
from samebits.arrays.trees import Tree
from samebits.precision import scope
from samebits.precision.casts import cast, cast_tree, map_arrays
from samebits.precision.names import dtype_name, parse_roles

P = ParamSpec("P")


@dataclasses.dataclass(frozen=True, init=False)
class Policy:
    """The dtypes in which weights are stored, maths is done and results are returned.

    Each may be given as a name or as any library's dtype, and is kept as a name. A cast touches
    only floating arrays, gives the same bits in every library, and can be differentiated. A cast
    to a role that is not floating changes nothing.

    Attributes:
        param: The dtype of the stored weights.
        compute: The dtype of inputs and of weights as they are read. By default, `param`.
        output: The dtype of results. By default, `compute`.
    """

    param: str
    compute: str
    output: str

    def __init__(self, param: Any = "float32", compute: Any = None, output: Any = None) -> None:
        dtype = param
        for role, given in {"param": param, "compute": compute, "output": output}.items():
            dtype = dtype_name(role, dtype if given is None else given)
            object.__setattr__(self, role, dtype)

    @classmethod
    def parse(cls, text: str) -> Policy:
        """A policy from its name in Keras, jmp or Lightning, in any letter case and spacing.

        "mixed_bfloat16" and "bf16-mixed" store float32. "bfloat16", "bf16" and "bf16-true" use
        that dtype throughout. "params=float32,compute=float16" and "p=f32,c=f16" name the roles.

        Example:
            >>> import samebits as sb
            >>> sb.Policy.parse("mixed_float16")
            Policy(param='float32', compute='float16', output='float16')
        """
        if not isinstance(text, str):
            raise TypeError(f"parse takes a string, got {text!r}. For a dtype, use Policy(dtype).")
        return cls(**parse_roles(text))

    def __str__(self) -> str:
        return f"params={self.param},compute={self.compute},output={self.output}"

    def cast_to_param(self, tree: Tree) -> Tree:
        """The tree with its floating arrays in the `param` dtype."""
        return cast_tree(tree, self.param, variables=True)

    def cast_to_compute(self, tree: Tree) -> Tree:
        """The tree with its floating arrays in the `compute` dtype."""
        return cast_tree(tree, self.compute, variables=True)

    def cast_to_output(self, tree: Tree) -> Tree:
        """The tree with its floating arrays in the `output` dtype."""
        return cast_tree(tree, self.output, variables=True)

    def wrap(self, function: Callable[P, Any], autocast: bool = True) -> Callable[P, Any]:
        """A layer: it casts floating inputs, runs `function` in a scope, and casts the outputs.

        The scope has the `compute` dtype. Where there is no scope yet and `compute` is `param`,
        none is opened. A `Variable` among the inputs is passed on, to be read in the scope.

        Where `output` is `compute`, a 0-d result in a wider dtype, such as a loss, keeps it.

        A layer whose `compute` is not floating, such as integer preprocessing, turns the scope off
        and leaves its inputs alone, even inside a mixed layer.

        Args:
            function: Takes and returns arrays, trees of them, or anything else.
            autocast: If False, the layer turns the scope off and casts nothing.
        """
        if not callable(function):
            raise TypeError(f"wrap takes a function, got {function!r}.")
        casts = arguments.flag("autocast", autocast)

        @functools.wraps(function, updated=())
        def layer(*args: P.args, **kwargs: P.kwargs) -> Any:
            if not casts:
                with scope.autocast(None):
                    return function(*args, **kwargs)
            return run_layer(self, function, args, kwargs)

        return layer


def run_layer(
    policy: Policy,
    function: Callable[..., Any],
    args: Any,
    kwargs: Any,
    *,
    cast_inputs: bool = True,
) -> Any:
    """Call a function on cast inputs, in the scope that the policy calls for. Cast its results."""
    is_floating = policy.compute in dtypes.FLOATS
    if cast_inputs:
        args, kwargs = cast_tree((args, kwargs), policy.compute, variables=False)
    if is_floating and policy.compute == policy.param and scope.current() == scope.ABSENT:
        results = function(*args, **kwargs)
    else:
        with scope.autocast(policy.compute if is_floating else None):
            results = function(*args, **kwargs)
    return map_arrays(lambda x: _cast_result(policy, x), results, variables=False)


def _cast_result(policy: Policy, x: Array) -> Array:
    source = dtypes.name_of(x.dtype)
    is_wider = source == "float64" or (source == "float32" and policy.output in dtypes.HALVES)
    if is_wider and not x.shape and policy.output == policy.compute:
        return x
    return cast(x, policy.output)
