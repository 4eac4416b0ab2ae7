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
