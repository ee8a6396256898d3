"""Complex numbers, by their real and imaginary parts."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives

from samebits.arrays.library import Array
from samebits.functions import pointwise as f
from samebits.jax.jaxprs import Equation, dtypes_in
from samebits.jax.tables import Handler, composed


def _is_complex(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.complexfloating))


def _on_complex(eqn: Equation) -> bool:
    return any(map(_is_complex, dtypes_in(eqn)))


def _parts(*arrays: Array) -> list[Array]:
    return [part(x) for x in arrays for part in (lax.real, lax.imag)]


_HANDLERS: dict[str, Handler] = {
    "mul": lambda a, b, **_: lax.complex(*f.complex_product(*_parts(a, b))),
    "div": lambda a, b: lax.complex(*f.complex_quotient(*_parts(a, b))),
    "square": lambda x: x * x,
    "conj": lambda x, **_: lax.complex(jnp.real(x), -jnp.imag(x)),
    "abs": lambda x: f.hypot(*_parts(x)),
    "exp": lambda x, **_: lax.complex(*f.polar(lax.exp(lax.real(x)), lax.imag(x))),
    "eq": lambda a, b: (lax.real(a) == lax.real(b)) & (lax.imag(a) == lax.imag(b)),
    "ne": lambda a, b: ~lax.eq(a, b),
}
for _name, _handler in _HANDLERS.items():
    composed(_name, _on_complex)(_handler)


def _by_parts(primitive: Any, *operands: Array, **params: Any) -> Array:
    def on(part: Handler) -> Array:
        return primitive.bind(*(part(x) if _is_complex(x.dtype) else x for x in operands), **params)

    return lax.complex(on(lax.real), on(lax.imag))


for _name in ["add", "add_jaxvals", "sub", "neg", "reduce_sum", "cumsum", "scatter_add"]:
    _primitive = getattr(primitives, f"{_name}_p")
    composed(_primitive.name, _on_complex)(functools.partial(_by_parts, _primitive))


@composed("integer_pow", when=_on_complex)
def _power(x: Array, *, y: int) -> Array:
    if y < 2:
        return 1 / _power(x, y=-y) if y < 0 else x if y else jnp.ones_like(x)
    return _power(x * x, y=y // 2) * x if y % 2 else _power(x * x, y=y // 2)


@composed("convert_element_type", when=_on_complex)
def _convert(x: Array, *, new_dtype: Any, **_: Any) -> Array:
    if new_dtype.name == "bool":
        return x != 0
    if not _is_complex(new_dtype):
        return lax.real(x)
    dtype = np.finfo(new_dtype).dtype
    return lax.complex(*(lax.convert_element_type(y, dtype) for y in (jnp.real(x), jnp.imag(x))))
