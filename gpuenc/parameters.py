"""Checks of single parameters, with messages that name them."""

from collections.abc import Collection
from math import inf
from numbers import Integral, Real
from typing import Any


def check_integer(name: str, value: Any, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}")


def check_count(name: str, value: Any, limit_name: str, limit: int) -> None:
    """A whole number from 1 to `limit`."""
    check_integer(name, value)
    if value > limit:
        raise ValueError(f"{name}={value} must not be more than {limit_name}={limit}")


def check_number(name: str, value: Any, *, allow_zero: bool = False, maximum: float = inf) -> None:
    finite = isinstance(value, Real) and not isinstance(value, bool) and -inf < float(value) < inf
    if not finite or value < 0 or (value == 0 and not allow_zero):
        bound = "of at least 0" if allow_zero else "above 0"
        raise ValueError(f"{name} must be a number {bound}, not {value!r}")
    if value > maximum:
        raise ValueError(f"{name} may be at most {maximum:g}, not {value!r}")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_flags(**flags: Any) -> None:
    """Refuse values such as the text "false", which Python would take as true."""
    for name, value in flags.items():
        check_choice(name, value, (True, False))
