"""What tests use to run code on real processes."""

import atexit
import functools
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest

import abreast
from abreast.launch.call import call_on_ranks
from forkserver import ForkServer

ROOT = Path(__file__).parent.parent
ABREAST = [sys.executable, "-m", "abreast"]

IS_THOROUGH = bool(os.environ.get("ABREAST_TEST_MATRIX"))

both_transports = pytest.mark.parametrize("transport", ["shm", "torch"])


@functools.cache
def fork_server():
    server = ForkServer()
    atexit.register(server.close)
    return server


def launch(fn, *args, n, transport="shm", env=None):
    """`abreast.launch` on the CPU, with ranks that start in milliseconds."""
    start = fork_server().start
    settings = {"ABREAST_TRANSPORT": transport, "ABREAST_DEVICE": "cpu", **(env or {})}
    with mock.patch.dict(os.environ, settings):
        return call_on_ranks(fn, args, n, start)


def failure(fn, *args, **options):
    """Return the exception of the rank that made the run fail."""
    with pytest.raises(abreast.RankFailed) as raised:
        launch(fn, *args, **options)
    return raised.value.__cause__ or raised.value


def own_lines(output):
    """Return the lines of a run's output, less the greetings that gloo prints in torch 2.9."""
    return [line for line in output.splitlines() if not line.startswith("[Gloo]")]


def script(folder, source, name="train.py"):
    path = Path(folder) / name
    path.write_text(textwrap.dedent(source).lstrip("\n"))
    return str(path)


def run(command, *, env=None, timeout=150, **options):
    """Run a command to its end, and keep its output as text."""
    environment = {**os.environ, "ABREAST_DEVICE": "cpu", **(env or {})}
    return subprocess.run(
        list(map(str, command)),
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )


class Job:
    """A command that a test acts on while it runs. `lines` is what it has printed so far."""

    def __init__(self, command, *, env=None, **options):
        self.lines = []
        self.process = subprocess.Popen(
            list(map(str, command)),
            env={**os.environ, "ABREAST_DEVICE": "cpu", **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )

    def wait_for(self, text, times=1):
        while sum(text in line for line in self.lines) < times:
            line = self.process.stdout.readline()
            assert line, "\n".join([f"it ended without {text!r}:", *self.lines])
            self.lines.append(line.rstrip("\n"))

    def end(self):
        """Wait for the end, and return the exit code."""
        self.lines += self.process.stdout.read().splitlines()
        return self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.kill()
