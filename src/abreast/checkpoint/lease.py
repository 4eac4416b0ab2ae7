"""Keep a second job out of a prefix in a store, which has no locks.

A job writes an object of its own among the claims, and rewrites it for as long as it lives. The
highest claim holds. So a job that was taken for dead, and comes back, finds that it has lost.
"""

from __future__ import annotations

import json
import os
import random
import secrets
import threading
import time
from contextlib import suppress
from itertools import count
from typing import Any

import psutil

from abreast.checkpoint.lock import UNKNOWN, in_use, process_space, this_process
from abreast.checkpoint.places import Url
from abreast.runtime.log import say

_SECONDS_FOR_THE_LAST_HOLDER = 2.0
_SECONDS_BETWEEN_RENEWALS = 3.0
_SECONDS_OF_A_LEASE = 20.0
_SECONDS_TO_LET_GO = 5.0
_PAUSE = 0.25


class Lease:
    def __init__(self, directory: Url) -> None:
        self._directory, self._claims = directory, directory / ".abreast-claims"
        self._name: str | None = None
        self._ended, self._pid = threading.Event(), os.getpid()
        self._renewer: threading.Thread | None = None

    def __del__(self) -> None:
        if os.getpid() == self._pid:
            self._ended.set()

    def is_held(self) -> bool:
        return self._name is not None and self._names()[-1:] == [self._name]

    def acquire(self, heir_to: str | None = None) -> None:
        self.release()
        while True:
            earlier = self._names()
            if earlier:
                self._outlast(self._claims / earlier[-1], heir_to)
            serial = int(earlier[-1].partition("-")[0]) + 1 if earlier else 1
            own = self._claims / f"{serial:09}-{secrets.token_hex(8)}"
            own.write_bytes(_statement(0))
            if set(self._names()) <= {*earlier, own.name}:
                break
            own.unlink()  # Of two jobs that come at once, at least one sees the other.
            time.sleep(random.SystemRandom().uniform(0, _PAUSE))
        self._name, self._ended = own.name, threading.Event()
        self._renewer = threading.Thread(
            target=_renew, args=[own, self._ended], name="abreast lease", daemon=True
        )
        self._renewer.start()
        for name in earlier:
            (self._claims / name).unlink()

    def release(self) -> None:
        renewer, self._renewer, self._name = self._renewer, None, None
        if renewer is not None and os.getpid() == self._pid:
            self._ended.set()
            renewer.join(_SECONDS_TO_LET_GO)

    def _names(self) -> list[str]:
        return sorted(found.name for found in self._claims.iterdir() if found.name[:9].isdigit())

    def _outlast(self, claim: Url, heir_to: str | None) -> None:
        """Return once the claim's job has let go or died. Raise if it lives."""
        start, first, left, has_spoken = time.monotonic(), None, None, False
        while (said := _read(claim)) is not None:
            holder, waited = said.get("holder", UNKNOWN), time.monotonic() - start
            lives = _lives_here(said)
            if holder == heir_to or lives is False:
                return
            first = first or said
            if said != first or (lives and waited > _SECONDS_FOR_THE_LAST_HOLDER):
                raise in_use(self._directory, holder)
            if lives is None:
                left = _SECONDS_OF_A_LEASE - self._age(claim) if left is None else left
                if left > 1 and not has_spoken:
                    has_spoken = True
                    say(
                        f"{self._directory} is claimed by {holder}. Unless that job shows a sign "
                        f"of life within {left:.0f} s, this one takes over."
                    )
                if waited > left:
                    return
            time.sleep(_PAUSE)

    def _age(self, claim: Url) -> float:
        """By the store's own clock, if it tells the time. It may round to whole seconds."""
        clock = self._claims / "clock"
        with suppress(OSError):
            clock.write_bytes(b"now")
            try:
                return max(0.0, clock.modified() - claim.modified() - 1)
            finally:
                clock.unlink()
        return 0.0


def _statement(renewals: int) -> bytes:
    began = psutil.Process().create_time() - psutil.boot_time()
    process = {"space": process_space(), "pid": os.getpid(), "began": began}
    return json.dumps({"holder": this_process(), **process, "renewals": renewals}).encode()


def _read(claim: Url) -> dict[str, Any] | None:
    try:
        return dict(json.loads(claim.read_bytes()))
    except FileNotFoundError:
        return None
    except (TypeError, ValueError):  # Not every store shows a file only once it is whole.
        return {}


def _lives_here(said: dict[str, Any]) -> bool | None:
    """Say whether the holder's process lives, or return None if it is not to be seen from here."""
    if not said.get("space") or said["space"] != process_space():
        return None
    try:
        process = psutil.Process(said["pid"])
        is_same = abs(process.create_time() - psutil.boot_time() - said["began"]) < 2
        return bool(is_same and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
    except psutil.Error:
        return None


def _renew(own: Url, ended: threading.Event) -> None:
    for renewals in count(1):
        if ended.wait(_SECONDS_BETWEEN_RENEWALS):
            break
        with suppress(OSError):  # The store may be away, or the claim taken over.
            own.read_bytes()
            own.write_bytes(_statement(renewals))
    with suppress(OSError):
        own.unlink()
