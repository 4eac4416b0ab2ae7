"""What each adapter does first: see that its trainer will do, and join the other processes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

import torch

from abreast.errors import ConfigError
from abreast.runtime.randomness import CPU, export_state, import_state
from abreast.session import init
from abreast.step import means
from abreast.world import World


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Around an adapter's imports, say what to install."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"abreast.integrations.{extra} needs a recent release of {extra} ({error}). Run:\n\n"
            f'    pip install --upgrade "abreast[{extra}]"'
        ) from error


def require_hooks(extra: str, base: object, names: str) -> None:
    """Refuse a release that would never call one of our overrides, and so train wrongly."""
    if missing := [name for name in names.split() if not hasattr(base, name)]:
        owner = getattr(base, "__name__", type(base).__name__)
        raise ConfigError(
            f"{extra} {version(extra)} has no `{owner}.{missing[0]}`, which abreast needs. "
            f"Install a release that docs/guides/{extra}.md names, or update both:\n\n"
            f'    pip install --upgrade "abreast[{extra}]"'
        )


def join_world(device: torch.device | str, bitwise: bool | None) -> World:
    """Return the World. All ranks go on with rank 0's random numbers, from where it had come to."""
    state = export_state(CPU)
    world = init(device=device, bitwise=bitwise)
    import_state(world.broadcast(state), CPU)
    return world


@contextmanager
def counting_advice(advice: str) -> Iterator[None]:
    """Around a loop. The refusal of a wrong mean shows a line that these users cannot write."""
    try:
        yield
    except ConfigError as error:
        problem, found, _ = str(error).partition(means.ADVICE)
        if not found:
            raise
        raise ConfigError(problem + advice) from None
