"""Pass a rank's output on in whole lines, so that ranks never garble each other's."""

from __future__ import annotations

import codecs
import locale
import os
from contextlib import suppress
from typing import BinaryIO, TextIO

from abreast.launch.bar import is_terminal
from abreast.launch.console import Console

_LONGEST_LINE = 16 * 2**20
_LONGEST_PICTURE = 1024


class Relay:
    """Copies one stream of one rank to `target`, and to `log` if there is one."""

    def __init__(self, target: TextIO, log: BinaryIO | None, console: Console) -> None:
        self._target, self._console = target, console
        self._log = log
        self._partial = bytearray()
        self._is_redrawing = False
        self._decoder = codecs.getincrementaldecoder(locale.getpreferredencoding(False))("replace")

    def feed(self, data: bytes) -> None:
        # A carriage return ends a line too: progress bars draw with it.
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if end or len(self._partial) > _LONGEST_LINE:
            self._write(bytes(self._partial) + data[:end])
            self._partial.clear()
        self._partial += data[end:]
        if end:
            self._is_redrawing = data[end - 1 : end] == b"\r"
        # tqdm writes the return first, so its latest picture is never a whole line. Showing that
        # now and again later is harmless on a terminal, unless it moves the cursor.
        is_picture = self._is_redrawing and self._partial and b"\x1b" not in self._partial
        if is_picture and len(self._partial) < _LONGEST_PICTURE and is_terminal(self._target):
            self._show(bytes(self._partial) + b"\r")

    def finish(self) -> None:
        if self._partial:
            self.feed(b"\n")

    def _write(self, lines: bytes) -> None:
        # A reader that has gone (`| head`) or a full disk is no reason to lose the run.
        if self._log is not None:
            with suppress(OSError):
                self._log.write(lines)
        self._show(lines)

    def _show(self, lines: bytes) -> None:
        with self._console.writing(self, self._target, ends_line=lines.endswith(b"\n")):
            self._send(lines)

    def _send(self, lines: bytes) -> None:
        try:
            # A notebook's streams take only text.
            if hasattr(self._target, "buffer"):
                self._target.flush()
                self._target.buffer.write(lines)
            else:
                self._target.write(self._decoder.decode(lines))
            self._target.flush()
        except BrokenPipeError:
            # Or Python would try again at exit, complain, and change the exit code.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._target.fileno())
        except OSError:
            pass
