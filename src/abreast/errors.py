"""The errors that abreast raises, and the words they share: which ranks, and which line."""

from __future__ import annotations

import os
import sys
import sysconfig
import threading
import warnings
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from types import FrameType
from typing import TypeVar

_Story = TypeVar("_Story", bound=Hashable)


class AbreastError(Exception):
    """The base of every error that abreast raises."""

    __module__ = "abreast"


class ConfigError(AbreastError, ValueError):
    """An argument, a setting or a use of the loop that cannot give the right answer."""

    __module__ = "abreast"


class OutOfStep(AbreastError, ValueError):
    """The ranks disagree: about a call, a shape, a dataset or a model."""

    __module__ = "abreast"


class RankFailed(AbreastError):
    """A rank raised, died or left. `rank` says which, where that is known."""

    __module__ = "abreast"

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class Stalled(AbreastError):
    """Nothing moved for as long as the timeout allows."""

    __module__ = "abreast"


class CheckpointError(AbreastError):
    """A checkpoint could not be written, or could not be restored."""

    __module__ = "abreast"


class DataError(AbreastError):
    """A shard could not be read, or is not what it was when the loader was saved."""

    __module__ = "abreast"


class AbreastWarning(UserWarning):
    """The category of abreast's warnings."""

    __module__ = "abreast"


def name_ranks(ranks: Iterable[int], *, most: int = 8) -> str:
    """Name a set of ranks in a few words, however many there are.

    >>> name_ranks([2]), name_ranks([5, 0, 1, 2, 7, 8])
    ('rank 2', 'ranks 0-2, 5, 7-8')
    """
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    text = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:most])
    if runs[most:]:
        text += f" and {sum(map(len, runs[most:]))} more"
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def group_ranks(stories: Mapping[int, _Story]) -> dict[_Story, list[int]]:
    """Put together the ranks that have the same story, the lowest rank's first."""
    groups: dict[_Story, list[int]] = {}
    for rank in sorted(stories):
        groups.setdefault(stories[rank], []).append(rank)
    return groups


def rank_table(stories: Mapping[int, str], *, most: int = 6) -> str:
    """Lay out one line for each distinct story, and at most `most` of them.

    >>> print(rank_table({0: "sum", 1: "mean", 2: "mean"}))
      rank 0     sum
      ranks 1-2  mean
    """
    groups = list(group_ranks(stories).items())
    rows = [(name_ranks(ranks), story) for story, ranks in groups[:most]]
    if groups[most:]:
        rows.append((name_ranks(r for _, ranks in groups[most:] for r in ranks), "(others)"))
    width = max(len(who) for who, _ in rows)
    return "\n".join(f"  {who:<{width}}  {story}" for who, story in rows)


_PACKAGE = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


@lru_cache(maxsize=4096)
def _installed_package(filename: str) -> str | None:
    """Return the top-level package or module that holds this file, if an installer put it there.

    >>> _installed_package(os.path.join("lib", "site-packages", "torch", "optim", "sgd.py"))
    'torch'
    """
    _, is_in_the_usual_place, rest = filename.rpartition(f"-packages{os.sep}")
    if is_in_the_usual_place:
        return rest.partition(os.sep)[0]
    # After `pip install --target`, the user's own files may lie right beside the packages.
    for entry in sys.path:
        folder = os.path.join(os.path.abspath(entry), "")
        if filename.startswith(folder):
            name = filename.removeprefix(folder).partition(os.sep)[0]
            if name in _recorded_in(folder):
                return name
    return None


@cache
def _recorded_in(folder: str) -> set[str]:
    """Not through `importlib.metadata`, which counts a project's own `.egg-info` as installed."""
    names: set[str] = set()
    with suppress(OSError):
        for info in [name for name in os.listdir(folder) if name.endswith(".dist-info")]:
            path = os.path.join(folder, info, "RECORD")
            with suppress(OSError), open(path, errors="replace") as record:
                names.update(line.partition(",")[0].partition("/")[0] for line in record)
    return names


@lru_cache(maxsize=4096)
def is_machinery(filename: str) -> bool:
    """Whether a source file is abreast's, torch's or Python's, and so never the user's."""
    torch = [folder + os.sep for folder in getattr(sys.modules.get("torch"), "__path__", ())]
    if filename.startswith((_PACKAGE, "<frozen", *torch)):
        return True
    package = _installed_package(filename)
    return package == "torch" or (package is None and filename.startswith(_STANDARD_LIBRARY))


def is_users(filename: str) -> bool:
    """Whether a source file is the user's own, rather than part of something installed."""
    return not is_machinery(filename) and _installed_package(filename) is None


def _user_frame(frame: FrameType, stops_at_a_library: bool = False) -> FrameType:
    """Find the user's innermost frame; failing that, the nearest library's."""
    nearest = None
    current: FrameType | None = frame
    while current is not None:
        filename = current.f_code.co_filename
        if is_users(filename) or (stops_at_a_library and not is_machinery(filename)):
            return current
        if nearest is None and not is_machinery(filename):
            nearest = current
        current = current.f_back
    return nearest or frame


def _origin() -> FrameType:
    """Find the frame that led to here.

    On a GPU, a backward pass runs on a thread of autograd's, while the caller's thread waits.
    """
    found, main = _user_frame(sys._getframe(2)), threading.main_thread().ident
    if is_users(found.f_code.co_filename) or main in (None, threading.get_ident()):
        return found
    waiting = sys._current_frames().get(main)
    if waiting is None or not str(waiting.f_globals.get("__name__")).startswith("torch.autograd"):
        return found
    return _user_frame(waiting)


def call_site(frame: FrameType | None = None, *, nearest: bool = False) -> str:
    """Return the line of the user's code that led to `frame` or to here, as `train.py:41`.

    With `nearest`, it may be the line of a library other than torch.
    """
    found = _user_frame(frame or sys._getframe(1), nearest) if frame or nearest else _origin()
    return f"{os.path.basename(found.f_code.co_filename)}:{found.f_lineno}"


def warn(message: str) -> None:
    """Issue an `AbreastWarning` that points at the user's line."""
    found = _origin()
    warnings.warn_explicit(
        message,
        AbreastWarning,
        found.f_code.co_filename,
        found.f_lineno,
        module=found.f_globals.get("__name__", "<string>"),
        registry=found.f_globals.setdefault("__warningregistry__", {}),
    )


def whole_number(name: str, value: object, *, least: int) -> int:
    """Return an argument as an int, or raise a `ConfigError` that names it."""
    index = getattr(value, "__index__", None)
    if index is None or isinstance(value, bool) or index() < least:
        raise ConfigError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(index())
