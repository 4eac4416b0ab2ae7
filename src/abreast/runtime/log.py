"""Speak to the user on standard error."""

from __future__ import annotations

import os
from contextlib import suppress


def in_our_name(text: str) -> str:
    """Show who is speaking, unless the text starts with the name of one of our errors."""
    return text if text.startswith("abreast.") else f"abreast: {text}"


def say(text: str) -> None:
    """Print in one write, past whatever lock the main thread may hold."""
    with suppress(OSError):
        os.write(2, f"{in_our_name(text)}\n".encode(errors="replace"))
