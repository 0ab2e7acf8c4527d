"""Checks on arguments, and the limits on sizes."""

import math
from numbers import Real
from typing import Any

import numpy as np

MAX_WEIGHTS = 2**27
MAX_TERMS = 2**20
MAX_HIDDEN_UNITS = 2**16
MAX_TILINGS = 2**12
MAX_LSTD_WEIGHTS = 2**13


def _as_number(name: str, value: Any) -> Any:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, got {value!r}.")
    return value


def check_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    value = _as_number(name, value)
    if not low <= value <= high:
        expected = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise ValueError(f"{name} must be {expected}, got {value!r}.")
    return float(value)


def check_positive(name: str, value: Any) -> float:
    if _as_number(name, value) <= 0:
        raise ValueError(f"{name} must be above 0, got {value!r}.")
    return float(value)


def check_integer(name: str, value: Any, low: int = 1, high: int = 2**63 - 1) -> int:
    """Returns `value` as an int from `low` to `high`. An integral float, such as `1e5`, is accepted."""
    value = _as_number(name, value)
    if value != int(value) or value < low:
        raise ValueError(f"{name} must be an integer of at least {low}, got {value!r}.")
    if value > high:
        raise ValueError(f"{name} must be at most {high:,}, got {value!r}.")
    return int(value)


def check_counts(low: int = 1, /, **counts: Any) -> None:
    """Each of `counts` must have an integer type, and be at least `low`."""
    for name, count in counts.items():
        if not isinstance(count, int | np.integer) or count < low:
            expected = "a positive integer" if low == 1 else f"an integer of at least {low}"
            raise ValueError(f"{name} must be {expected}, got {count!r}.")


def read_flag(name: str, value: Any) -> bool:
    """A boolean from a scalar of any type. A container raises ValueError, since `bool([False])` is true."""
    is_flag = value is None or type(value) is np.bool_
    if not (is_flag or (math.prod(getattr(value, "shape", ())) == 1 and value in (0, 1))):
        raise ValueError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def check_size_limit(quantity: str, size: int, limit: int, remedy: str) -> int:
    """Raises ValueError if `size` exceeds `limit`. Call it before the allocation."""
    if size > limit:
        text = f"{size:,}" if size < 10**18 else f"about 10^{int(math.log10(size))}"
        raise ValueError(f"Too many {quantity}: {text}, and the limit is {limit:,}. {remedy}")
    return size
