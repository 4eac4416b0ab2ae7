"""A command on a real pseudo-terminal, and what a person would see there."""

import os
import re
import time

import pexpect
import pyte

WIDTH = 100


class Terminal:
    def __init__(self, command, *, env=None):
        self._screen = pyte.Screen(WIDTH, 400)
        self._stream = pyte.ByteStream(self._screen)
        environment = {**os.environ, "ABREAST_DEVICE": "cpu", "TERM": "xterm", **(env or {})}
        program, *arguments = map(str, command)
        self.process = pexpect.spawn(program, arguments, env=environment, dimensions=(400, WIDTH))

    @property
    def lines(self):
        """The screen down to the cursor, less the greetings that gloo prints in torch 2.9."""
        rows = (self._screen.buffer[y] for y in range(self._screen.cursor.y + 1))
        lines = ["".join(row[x].data for x in range(WIDTH)).rstrip() for row in rows]
        return [line for line in lines if line and not line.startswith("[Gloo]")]

    def wait_for(self, pattern):
        """Wait until the last line matches, and return the match."""
        deadline = time.monotonic() + 120
        while not (found := re.fullmatch(pattern, "".join(self.lines[-1:]))):
            assert self._read() and time.monotonic() < deadline, "\n".join([pattern, *self.lines])
        return found

    def type(self, line):
        self.process.sendline(line)

    def end(self):
        while self._read():
            pass
        return self.process.wait()

    def _read(self):
        try:
            self._stream.feed(self.process.read_nonblocking(2**16, timeout=1))
        except pexpect.TIMEOUT:
            pass
        except pexpect.EOF:
            return False
        return True

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.close(force=True)
