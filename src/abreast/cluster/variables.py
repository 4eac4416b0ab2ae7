"""Read environment variables as people type them, and complain about them by name."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from abreast.errors import ConfigError


def natural(text: str) -> int | None:
    """Return the non-negative integer that `text` spells in plain digits, or else None.

    >>> [natural(text) for text in (" 12 ", "1_0", "-1", "1.0")]
    [12, None, None, None]
    """
    return int(text) if re.fullmatch(r"\s*[0-9]{1,30}\s*", text) else None


class Number(NamedTuple):
    """A variable that holds a number. It prints as `RANK=3`."""

    name: str
    value: int

    def __str__(self) -> str:
        return f"{self.name}={self.value}"


class Variables:
    """An environment in which stray spaces do not count, and a blank variable is unset.

    Errors name `launcher`, which the caller sets once it knows it, and every variable that
    was looked for and found blank.
    """

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.launcher: str | None = None
        self._environ = environ
        self._blank: set[str] = set()

    def first(self, *names: str) -> str | None:
        """Return the first of `names` that is set."""
        for name in names:
            if self._environ.get(name, "").strip():
                return name
            if name in self._environ:
                self._blank.add(name)
        return None

    def text(self, *names: str) -> str | None:
        """Return the value of the first of `names` that is set."""
        name = self.first(*names)
        return None if name is None else self._environ[name].strip()

    def number(self, *names: str) -> Number | None:
        """Return the first of `names` that is set, which must hold a non-negative integer."""
        name = self.first(*names)
        if name is None:
            return None
        value = natural(self._environ[name])
        if value is None:
            raise self.error(
                f"{name}={self._environ[name]!r} is not a non-negative integer. "
                "Write it in plain digits, or unset it."
            )
        return Number(name, value)

    def error(self, message: str) -> ConfigError:
        """Return the error to raise for `message`."""
        if self.launcher is not None:
            message += f" (Launcher: {self.launcher}.)"
        if self._blank:
            message += f" Empty, and so taken as unset: {', '.join(sorted(self._blank))}."
        return ConfigError(message)
