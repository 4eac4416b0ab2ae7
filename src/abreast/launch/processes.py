"""Start a rank's process, and see to it that none outlives its supervisor."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

from abreast.launch import link


class Process(Protocol):
    """As much of `subprocess.Popen` as the supervisor uses. It leads a process group."""

    @property
    def pid(self) -> int: ...
    def poll(self) -> int | None: ...
    def wait(self) -> int: ...


class Request(NamedTuple):
    """What a rank's process starts with."""

    arguments: Sequence[str]
    """Those of `abreast.launch.rank`."""
    environment: Mapping[str, str]
    stdout: int
    stderr: int
    descriptors: Sequence[int]
    """Further ones that it inherits, under the same numbers."""


Starter = Callable[[Request], Process]


def common_environment(size: int, port: int, *, has_bar: bool = False) -> dict[str, str]:
    """Return the variables that all ranks of a run get: loopback alone, and a fresh secret."""
    # An outer torchrun's variables would send the ranks to its store.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("TORCHELASTIC_", "PET_"))
        and name not in (link.STORE_SOCKET, link.PRIVATE_FILES, link.HAS_BAR)
    }
    if has_bar:
        inherited[link.HAS_BAR] = "1"
    # Or a set of strings has another order on each rank. A fixed one would hide from `abreast
    # check` that the script depends on it.
    if inherited.get("PYTHONHASHSEED", "") in ("", "random"):
        inherited["PYTHONHASHSEED"] = str(int.from_bytes(os.urandom(4), "big"))
    return inherited | {
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "NCCL_SOCKET_IFNAME": "lo",
        link.SECRET: os.urandom(32).hex(),
    }


def spawn(request: Request) -> Process:
    """Start a rank in a fresh interpreter and a session of its own."""
    return subprocess.Popen(
        [sys.executable, "-u", "-m", "abreast.launch.rank", *request.arguments],
        env=request.environment,
        stdin=None if request.environment["RANK"] == "0" else subprocess.DEVNULL,
        stdout=request.stdout,
        stderr=request.stderr,
        pass_fds=request.descriptors,
        start_new_session=True,
    )


def signal_group(process: Process, number: int) -> None:
    """Signal a rank and what it started, if any of them is left."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


class Guardian:
    """A shell that kills the ranks' process groups if the supervisor dies without doing so.

    It waits for the end of a pipe that only the supervisor holds, so it works after SIGKILL,
    and on ranks that are stopped or stuck in native code.
    """

    _SCRIPT = 'while read -r g; do all="$all -$g"; done; kill -s KILL -- $all'

    def __init__(self) -> None:
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", self._SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def watch(self, process: Process) -> None:
        assert self._shell.stdin is not None
        self._shell.stdin.write(b"%d\n" % process.pid)

    def dismiss(self) -> None:
        with self._shell:
            self._shell.kill()
