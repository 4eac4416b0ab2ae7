"""Find `exchange.c` in its compiled form. Without a compiler, abreast is installed without it."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from types import ModuleType

from abreast import settings


def load() -> ModuleType | None:
    """Return the module, unless it is missing or turned off."""
    return _import() if settings.wants_compiled() else None


@cache
def _import() -> ModuleType | None:
    try:
        return import_module("abreast.comm.backends._exchange")
    except ImportError:
        return None
