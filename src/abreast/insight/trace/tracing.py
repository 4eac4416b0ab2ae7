"""In the command: have the ranks keep a log, and turn it into the trace and its page."""

from __future__ import annotations

import os
import tempfile
import time
from pathlib import Path

import numpy as np

from abreast import settings
from abreast.errors import ConfigError
from abreast.insight.starting import with_variables
from abreast.insight.trace import page, perfetto
from abreast.insight.trace.log import TraceLog
from abreast.insight.trace.timeline import read_timeline, read_waste
from abreast.insight.trace.verdict import judge
from abreast.launch.processes import Starter

_CHUNKS_OF_ALL_RANKS = 2**15
_LEAST_CHUNK = 2**9


def destination(typed: Path) -> Path:
    """Return where the trace will go. Raise now if it cannot, rather than after the run."""
    path = Path(os.path.expanduser(typed))
    problem = None
    try:
        if path.suffix.lower() in (".html", ".py"):
            problem = "name a JSON file, as in `--trace run.json`; the page is put beside it"
        elif path.is_dir() or path.with_suffix(".html").is_dir():
            problem = "it is a folder, or its page would be"
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
            if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
                problem = "it is not a file that can be written"
    except OSError as error:
        problem = error.strerror
    if problem:
        raise ConfigError(f"cannot write a trace to {str(typed)!r}: {problem}")
    return path


class Tracing:
    """The trace of one attempt at a run, which begins now. `start` starts ranks that record."""

    def __init__(self, folder: str, ranks: int, command: str, start: Starter) -> None:
        self._ranks, self._command = ranks, command
        chunk = max(_LEAST_CHUNK, _CHUNKS_OF_ALL_RANKS // ranks)
        self._log = TraceLog(folder, time.monotonic_ns(), chunk)
        try:
            self._log.create(ranks)
        except OSError as error:
            raise ConfigError(f"cannot record in {folder}: {error.strerror}. Set TMPDIR") from None
        self.start = with_variables(start, {settings.TRACE: self._log.pack()})

    def write(self, path: Path, ending: str) -> str:
        """Write both files once the ranks have ended, and return what to tell the user."""
        end, beside = time.monotonic_ns(), path.with_suffix(".html")
        try:
            timeline = read_timeline(self._log, self._ranks, end, self._command, ending)
            shares = np.array([track.shares() for track in timeline.tracks])
            findings = judge(shares, read_waste(self._log, self._ranks))
            path.write_text(perfetto.render(timeline, findings[0].headline))
            beside.write_text(page.render(timeline, findings, path.name), "utf-8", "replace")
        except OSError as error:
            return f"the trace could not be written to {path}: {error}"
        return f"{findings[0].headline}. See {beside}, or open {path} in Perfetto."
