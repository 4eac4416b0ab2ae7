"""Draw the progress bar, on a terminal's last line or in a notebook's cell."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple, TextIO

# Not a carriage return, at which a line-buffered stream would send half a line.
ERASE = "\x1b[1G\x1b[K"
_USUAL_WIDTH = 80


class Reading(NamedTuple):
    """How far one loader or one `map` has come, on all ranks together."""

    label: str
    done: int
    total: int | None
    speed: float | None = None
    unit: str = "samples"
    """What `speed` counts in a second."""
    seconds_left: float | None = None

    def line(self) -> str:
        """Say it in plain words.

        >>> Reading("epoch 3", 42, 100, 5120.0, "samples", 72.0).line()
        'epoch 3: 42/100, 5,120 samples/s, 01:12 left'
        """
        return f"{self.label}: {self._figures()}"

    def picture(self, width: int, *, plain: bool = False) -> str:
        """Draw it in exactly `width` characters, which are ASCII if `plain`."""
        from tqdm import tqdm

        figures = self._figures()
        if not self.total or self.done > self.total or len(self.line()) + 12 > width:
            return self.line()[:width].ljust(width)
        shape = f"{self.label}: {{percentage:3.0f}}%|{{bar}}| {figures}"
        return tqdm.format_meter(self.done, self.total, 0, width, ascii=plain, bar_format=shape)

    def _figures(self) -> str:
        from tqdm import tqdm  # Not at the top: the supervisor must start quickly.

        count = f"{self.done}/{self.total}" if self.total else str(self.done)
        if self.speed is None:
            return count
        speed = f"{self.speed:,.0f}" if self.speed >= 100 else f"{self.speed:.3g}"
        figures = f"{count}, {speed} {self.unit}/s"
        if self.seconds_left is None:
            return figures
        return f"{figures}, {tqdm.format_interval(self.seconds_left)} left"


class Bar:
    """Shows the reading of the owner that came last, as an evaluation does within an epoch."""

    def __init__(self) -> None:
        self._readings: dict[int, Reading] = {}

    def show(self, owner: int, reading: Reading | None) -> None:
        """Replace an owner's reading, or withdraw it."""
        if reading is not None:
            self._readings[owner] = reading
        elif self._readings.pop(owner, None) is None:
            return
        self.draw()

    def close(self) -> None:
        for owner in list(self._readings):
            self.show(owner, None)

    def draw(self) -> None:
        raise NotImplementedError

    @property
    def _latest(self) -> Reading | None:
        return next(reversed(self._readings.values()), None)


class NotebookBar(Bar):
    """One output in each cell, which is updated in place. It can be emptied, but not removed."""

    _display: Any = None
    _cell: int | None = None

    def draw(self) -> None:
        content = {"text/plain": self._latest.picture(_USUAL_WIDTH) if self._latest else ""}
        cell = import_module("IPython").get_ipython().execution_count
        if cell != self._cell and self._latest:
            self._cell, display = cell, import_module("IPython.display").display
            self._display = display(content, raw=True, display_id=True)
        else:
            self._display.update(content, raw=True)


class TerminalBar(Bar):
    """The bar fills its line, so that text which nobody made way for still starts on a new one."""

    def __init__(self, terminal: TextIO) -> None:
        super().__init__()
        self._descriptor, self._encoding = terminal.fileno(), terminal.encoding
        self._pid = os.getpid()
        self._is_line_free = True
        self._guests: set[int] = set()
        self._undo = ExitStack()

    def draw(self) -> None:
        # A loader's worker inherits this object, with a reading that is long out of date.
        if self._is_line_free and os.getpid() == self._pid and not _is_tqdm_drawing():
            with suppress(OSError):  # The terminal may have gone.
                width = os.get_terminal_size(self._descriptor).columns or _USUAL_WIDTH
                plain = not self._encoding.lower().startswith("utf")
                picture = self._latest.picture(width, plain=plain) if self._latest else ""
                os.write(self._descriptor, (ERASE + picture).encode(self._encoding))

    def make_way(self) -> None:
        """Take the bar off the screen until `come_back`."""
        if self._is_line_free and self._readings:
            with suppress(OSError):
                os.write(self._descriptor, ERASE.encode())
        self._is_line_free = False

    def come_back(self) -> None:
        """Say that the cursor is at the start of an empty line."""
        self._is_line_free = True
        if self._readings:
            self.draw()

    def guard(self, owner: int) -> None:
        """Make way for whatever this process prints, until every owner has called `release`."""
        if not self._guests:
            for stream in {sys.stdout, sys.stderr}:
                if isinstance(stream, io.TextIOWrapper) and is_terminal(stream):
                    self._intercept(stream)
        self._guests.add(owner)

    def release(self, owner: int) -> None:
        self._guests.discard(owner)
        if not self._guests:
            self._undo.close()
            self._is_line_free = True

    def _intercept(self, stream: Any) -> None:
        # On the stream itself, since logging's handlers hold on to it. In whole lines, since
        # another rank may draw the bar between two writes.
        before = {"line_buffering": stream.line_buffering, "write_through": stream.write_through}
        theirs, ours = vars(stream).get("write"), partial(self._write, stream.write)
        stream.reconfigure(line_buffering=True, write_through=False)
        stream.write = ours

        @self._undo.callback
        def restore() -> None:
            if stream.write is ours and not stream.closed:
                stream.reconfigure(**before)
                del stream.write
                if theirs is not None:
                    stream.write = theirs

    def _write(self, write: Callable[[str], int], text: str) -> int:
        if not text or not self._guests:
            return write(text)
        write(ERASE + text if self._is_line_free else text)
        self._is_line_free = text.endswith("\n")
        if self._readings and sys.gettrace() is None:  # A debugger's prompt would come next.
            self.draw()
        return len(text)


def _is_tqdm_drawing() -> bool:
    """A bar of the script's own has the line. Its writes may bypass `guard`, so ask tqdm."""
    theirs = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    return bool(getattr(theirs, "_instances", None))


def is_terminal(stream: TextIO | None) -> bool:
    with suppress(AttributeError, OSError, ValueError):
        return stream is not None and stream.isatty() and os.isatty(stream.fileno())
    return False


def in_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel.")


def find_bar() -> Bar | None:
    """Return a bar on this process's standard error, or None if that is a file or a pipe."""
    if in_notebook():
        bar: Bar = NotebookBar()
    elif is_terminal(sys.stderr) and os.environ.get("TERM") != "dumb":
        bar = TerminalBar(sys.stderr)
    else:
        return None
    # There is room for one, so all who draw on a stream share the bar that it holds.
    shared: Bar = vars(sys.stderr).setdefault("abreast_bar", bar)
    return shared
