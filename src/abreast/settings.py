"""Read `init`'s arguments and the variables that stand in for them, as people type them."""

from __future__ import annotations

import math
import os
from typing import Any

from abreast.errors import ConfigError

# The commands set these for their ranks.
CHECK = "ABREAST_CHECK"
CHECKPOINT_SANDBOX = "ABREAST_CHECKPOINT_SANDBOX"
TRACE = "ABREAST_TRACE"

DEFAULT_TIMEOUT = 1800.0
_TRANSPORTS = ("auto", "shm", "torch")
_UNITS = {"s": 1, "m": 60, "h": 3600}
_LONGEST_TIMEOUT = 1e6  # Seconds. Further on, torch's and the system's clocks overflow.


def variable(name: str) -> str | None:
    """Return an environment variable without stray spaces or quotes. A blank one is unset."""
    return os.environ.get(name, "").strip().strip("'\"").strip() or None


def transport() -> str:
    typed = variable("ABREAST_TRANSPORT") or "auto"
    if typed.lower() not in _TRANSPORTS:
        raise ConfigError(
            f"ABREAST_TRANSPORT={typed!r} is not one of auto, shm and torch (gloo or NCCL)."
        )
    return typed.lower()


def wants_compiled() -> bool:
    typed = variable("ABREAST_COMPILED") or "1"
    if typed.lower() not in ("0", "1", "off", "on", "false", "true"):
        raise ConfigError(f"ABREAST_COMPILED={typed!r} is neither 0 nor 1.")
    return typed.lower() in ("1", "on", "true")


def seconds(name: str, typed: Any) -> float:
    """Read a duration above zero: a number of seconds, text such as `30m`, or a `timedelta`."""
    try:
        if hasattr(typed, "total_seconds"):
            number = typed.total_seconds()
        elif isinstance(typed, str) and (unit := _UNITS.get(typed.strip()[-1:].lower())):
            number = float(typed.strip()[:-1]) * unit
        else:
            number = float(typed)
    except (TypeError, ValueError):
        number = math.nan
    if isinstance(typed, bool) or not number > 0:
        raise ConfigError(f"{name}={typed!r} is not a number of seconds above 0, such as 600.")
    return float(min(number, _LONGEST_TIMEOUT))


def timeout(given: Any) -> float:
    if given is not None:
        return seconds("timeout", given)
    return seconds("ABREAST_TIMEOUT", variable("ABREAST_TIMEOUT") or DEFAULT_TIMEOUT)
