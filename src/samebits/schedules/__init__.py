"""Learning-rate schedules, with the argument names and values of DeePMD-kit's.

A schedule is called with a step, or given to an optimizer as `lr`.

Example:
    >>> import samebits as sb
    >>> schedule = sb.schedules.cosine(start_lr=1e-3, num_steps=1100, stop_lr=0, warmup_steps=100)
    >>> schedule(50), schedule(600), schedule(5000)
    (0.0005, 0.0005, 0.0)
"""

from samebits.schedules._config import from_config
from samebits.schedules._makers import constant, cosine, exponential, join, linear, wsd
from samebits.schedules._schedule import Schedule

__all__ = ["Schedule", "constant", "cosine", "exponential", "from_config", "join", "linear", "wsd"]
