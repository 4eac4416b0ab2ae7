"""Hooks on the user's modules, which leave no trace in a copy or a pickle."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import nn

from abreast.runtime.uncompiled import uncompiled


def no_hook() -> Callable[..., None]:
    """Return a hook that does nothing, and whose pickle names only the standard library."""
    return nullcontext().__exit__


class Hook:
    """Calls `action` with the module. A deep copy of the module gets `in_copies`, or nothing."""

    def __init__(
        self, action: Callable[[Any], None], in_copies: Callable[..., None] | None = None
    ) -> None:
        self._action, self._in_copies = uncompiled(action), in_copies

    def __call__(self, module: nn.Module, *_: Any) -> None:
        self._action(module)

    def __deepcopy__(self, memo: object) -> Callable[..., None]:
        return self._in_copies or no_hook()

    def __reduce__(self) -> Any:
        return getattr, (nullcontext(), "__exit__")
