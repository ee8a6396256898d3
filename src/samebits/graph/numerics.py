"""The switches that trade the promise of equal bits for a compiler's shortcuts."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class Numerics:
    """Which shortcuts a compiled target must not take. All on, the default, gives the same bits.

    With a switch off, results may differ between targets and machines. Eager ignores all three.

    Attributes:
        division_rounding: Round every division correctly. Off, a target may multiply by a
            reciprocal or divide approximately.
        pow_precision: Compute bias corrections in pairs of floats. Off, they are `1 - beta ** step`
            with the plain power of the compute dtype.
        emulate_precision_casts: Keep every `ops.round_to` in a rule, and round each product before
            adding to it. Off, a target drops those casts and may fuse multiply-adds.
    """

    division_rounding: bool = True
    pow_precision: bool = True
    emulate_precision_casts: bool = True

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, got {value!r}.")


EXACT = Numerics()
