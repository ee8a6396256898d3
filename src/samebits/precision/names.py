"""The ways in which people spell dtypes and policies."""

from __future__ import annotations

import re
from typing import Any

from samebits.arrays import arguments, dtypes

_ALIASES = {
    **{f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)},
    "bf16": "bfloat16",
    "half": "float16",  # On any device.
    "full": "float32",
    "double": "float64",
    **{name: name for name in dtypes.NAMES},
}
_ROLES = {"p": "param", "params": "param", "c": "compute", "o": "output"}
_ROLES |= {role: role for role in _ROLES.values()}


def dtype_name(argument: str, dtype: Any) -> str:
    """The name of a dtype in any spelling, or of any library's dtype object."""
    if not isinstance(dtype, str):
        name = dtypes.name_of(dtype)
        if name not in dtypes.NAMES:
            raise TypeError(f"{argument} must be a dtype or its name, got {dtype!r}.")
        return name
    name = dtype.strip().lower()
    if name not in _ALIASES:
        raise ValueError(
            f"{argument} is {dtype!r}, no dtype. {arguments.suggestion(name, _ALIASES)}"
        )
    return _ALIASES[name]


def parse_roles(text: str) -> dict[str, str]:
    """The dtypes that a policy's name gives, by role."""
    compact = "".join(text.lower().split())
    if "=" not in compact:
        return _parse_name(text, re.sub("[-_]", "", compact))
    roles: dict[str, str] = {}
    for item in compact.rstrip(",").split(","):
        key, _, dtype = item.partition("=")
        if key not in _ROLES:
            hint = arguments.suggestion(key, _ROLES)
            raise ValueError(f"The policy {text!r} names the role {key!r}. {hint}")
        if _ROLES[key] in roles:
            raise ValueError(f"The policy {text!r} sets {_ROLES[key]} twice. Remove one.")
        roles[_ROLES[key]] = dtype_name(f"{key} in the policy {text!r}", dtype)
    return roles


def _parse_name(text: str, word: str) -> dict[str, str]:
    bare = re.sub("^mixed|mixed$|true$", "", word, count=1)
    if word == "16":  # Lightning means mixed by it, and others do not.
        raise ValueError('The policy "16" could mean either "16-mixed" or "16-true". Say which.')
    dtype = _ALIASES.get(bare) or _ALIASES.get(f"f{bare}" if bare.isdigit() else "")
    if dtype and "mixed" not in word:
        return {"param": dtype}
    if dtype in dtypes.HALVES:
        return {"param": "float32", "compute": dtype}
    known = ["mixed_bfloat16", "mixed_float16", "bf16-mixed", "bf16-true", *dtypes.FLOATS]
    raise ValueError(f"There is no policy {text!r}. {arguments.suggestion(text.lower(), known)}")
