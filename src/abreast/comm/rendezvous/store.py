"""How ranks first find each other: through a key-value store, with no pickles and no silence."""

from __future__ import annotations

import hmac
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from abreast.cluster.launchers import PLAIN
from abreast.cluster.network import is_loopback
from abreast.cluster.placement import Placement
from abreast.comm.rendezvous.sockets import allow_sockets, is_listening, listen_for_store
from abreast.comm.watchdog import TICK, report_after
from abreast.comm.watchdog.thread import give_up
from abreast.errors import ConfigError, RankFailed, Stalled, call_site, name_ranks
from abreast.launch import link, private_files
from abreast.runtime.log import say

# Processes start seconds apart even when all is well.
_LEAST_PATIENCE = 10.0
_SHORTEST_PAUSE = 0.003
_SECONDS_FOR_THE_STORE = 2.0
_ERRORS = {error.__name__: error for error in (ConfigError, Stalled)}


class Rendezvous:
    """Returns once rank 0 knows of this rank. `store` then holds this run's keys alone.

    In each round every rank writes one value and reads one answer, however many ranks there are.
    Whoever reaches the store can write to it, so both are signed with `secret`.
    """

    def __init__(
        self, placement: Placement, timeout: float, adopted: dist.Store | None, secret: bytes
    ) -> None:
        self.keep_waiting: Callable[[], None] = lambda: None
        """Raises if there is no point in waiting on. The watchdog's, once there is one."""
        self.files: private_files.PrivateFiles | None = None
        """The supervisor's, if the store is one of them."""
        self._secret = secret
        self.rank, self.size = placement.rank, placement.size
        self.patience = max(timeout, _LEAST_PATIENCE)
        self._where = f" at {placement.address}:{placement.port}" if placement.address else ""
        self._advice = ""
        # One on each host, since any host may be the only one that has started.
        self._speaks = self.rank == 1 or not placement.local_rank
        self._rounds = self._welcomed = 0
        self._unanswered = 0.0
        allow_sockets(self.size)
        with self._blaming_rank_0():
            self._shared = dist.PrefixStore("abreast", adopted or self._open_store(placement))
            # torchrun's store outlives a failed attempt, and its count of restarts differs
            # between hosts. So rank 0 draws a prefix, and tells whoever greets it.
            self._prefix = secrets.token_hex(8) if self.rank == 0 else self._greet()
            self.store = dist.PrefixStore(self._prefix, self._shared)
            if self.store.add(f"claim/{self.rank}", 1) > 1:
                raise ConfigError(
                    f"several processes claim to be rank {self.rank}. Was RANK exported before "
                    "the launcher started them? Leave it unset, or give each its own."
                )

    def ask(self, value: Any, answer: Callable[[list[Any]], Sequence[Any]]) -> Any:
        """Return this rank's entry of `answer(every rank's value)`, by way of JSON.

        Rank 0 alone calls `answer`. A `ConfigError` of that is raised on every rank.
        """
        self._rounds += 1
        with self._blaming_rank_0():
            if self.rank == 0:
                return self._chair(value, answer)
            self._write({self._key("value", self.rank): value})
            key = self._key("answer", self.rank)
            # Rank 0 knows who is missing, and says so sooner.
            self._wait(lambda: None if self.store.check([key]) else 0, slack=self.patience)
            ((error, reply),) = self._read([key])
        if error:
            raise _ERRORS[error](reply)
        return reply

    def first(self, value: Any) -> Any:
        """Return the value of the lowest rank that has one, or None."""
        return self.ask(value, lambda values: [next(filter(None, values), None)] * self.size)

    def take(self, value: Any, source: int) -> Any:
        """Return the value of rank `source`, which may be another for each rank."""
        return self.ask([value, source], lambda pairs: [pairs[rank][0] for _, rank in pairs])

    def _chair(self, own: Any, answer: Callable[[list[Any]], Sequence[Any]]) -> Any:
        others, lowest = range(1, self.size), 1

        def is_late(rank: int) -> bool:
            return not self.store.check([self._key("value", rank)])

        def first_late() -> int | None:
            nonlocal lowest
            if self._rounds == 1:
                self._welcome()
            lowest = next(filter(is_late, range(lowest, self.size)), self.size)
            return lowest if lowest < self.size else None

        try:
            self._wait(first_late, is_late)
            replies = answer([own, *self._read([self._key("value", rank) for rank in others])])
        except (ConfigError, Stalled) as error:
            failure = type(error).__name__, str(error)
            self._write({self._key("answer", rank): failure for rank in others})
            raise
        self._write({self._key("answer", rank): (None, replies[rank]) for rank in others})
        return json.loads(json.dumps(replies[0]))

    def _key(self, kind: str, rank: int) -> str:
        return f"round/{self._rounds}/{kind}/{rank}"

    def _write(self, values: Mapping[str, Any]) -> None:
        texts = {key: json.dumps(value) for key, value in values.items()}
        signed = [f"{self._signature(key, text.encode())} {text}" for key, text in texts.items()]
        self.store.multi_set(list(texts), signed)  # type: ignore[attr-defined,unused-ignore]

    def _read(self, keys: list[str]) -> Iterator[Any]:
        for key, signed in zip(keys, self.store.multi_get(keys), strict=True):  # type: ignore[attr-defined,unused-ignore]
            signature, _, text = signed.partition(b" ")
            if not hmac.compare_digest(signature, self._signature(key, text).encode()):
                raise ConfigError(
                    f"a message in `abreast.init()` was not signed with rank {self.rank}'s secret, "
                    f"and was not read. Set {link.SECRET} to the same value on every rank, or on "
                    "none."
                )
            yield json.loads(text)

    def _signature(self, key: str, text: bytes) -> str:
        return hmac.digest(self._secret, f"{self._prefix}/{key} ".encode() + text, "sha256").hex()

    def _welcome(self) -> None:
        tickets = self._shared.add("tickets", 0)
        if tickets > self._welcomed:
            self._welcomed = tickets
            self._shared.set("welcome", json.dumps([tickets, self._prefix, self.size]))

    def _greet(self) -> str:
        """Draw a ticket. A welcome that covers it was written since, and so by this attempt."""
        ticket, prefix, size = self._shared.add("tickets", 1), "", 0

        def first_late() -> int | None:
            nonlocal prefix, size
            if not self._shared.check(["welcome"]):
                return 0
            covered, prefix, size = json.loads(self._shared.get("welcome"))
            return None if covered >= ticket else 0

        self._wait(first_late)
        if self.rank >= size:
            raise ConfigError(
                f"rank {self.rank} was told of {self.size} ranks, but rank 0{self._where} of "
                f"{size}. Give all the same WORLD_SIZE, and each job a MASTER_PORT of its own."
            )
        return prefix

    def _wait(
        self,
        first_late: Callable[[], int | None],
        is_late: Callable[[int], bool] = lambda rank: False,
        slack: float = 0.0,
    ) -> None:
        """Wait until `first_late` names no rank. Only a report asks which others are late too."""

        def problem(first: int, seconds: float) -> str:
            late = [first, *filter(is_late, range(first + 1, self.size))]
            where = self._where or " in the existing group"
            return (
                f"{name_ranks(late)} did not arrive at `abreast.init()` ({call_site()}) in "
                f"{seconds:g} s. The {self.size} ranks meet{where}.{self._advice}"
            )

        waited, before, has_warned = 0.0, None, slack > 0 or not self._speaks
        while (late := first_late()) is not None:
            self._unanswered = 0.0
            self.keep_waiting()
            if late != before:
                waited, before = 0.0, late
            if waited >= self.patience + slack:
                raise Stalled(problem(late, self.patience))
            if waited >= report_after(self.patience) and not has_warned:
                has_warned = True
                say(f"{problem(late, report_after(self.patience))} Still waiting.")
            start = time.monotonic()
            # Ever more seldom, so that a thousand ranks that wait leave the store time to work.
            time.sleep(min(_SHORTEST_PAUSE + waited / 8, TICK))
            waited += min(time.monotonic() - start, 2 * TICK)  # Time suspended does not count.

    @contextmanager
    def _blaming_rank_0(self) -> Iterator[None]:
        start, done = time.monotonic(), threading.Event()
        silence = f"rank 0 is not responding{self._where} during `abreast.init()` ({call_site()})"

        def guard() -> None:
            # A request to a store whose process is frozen has no time limit, and never returns.
            self._unanswered = 0.0
            while not done.wait(TICK):
                self._unanswered += TICK
                if self._unanswered > self.patience + _SECONDS_FOR_THE_STORE:
                    give_up(Stalled(f"{silence}."))

        threading.Thread(target=guard, name="abreast rendezvous", daemon=True).start()
        try:
            yield
        except dist.DistError as error:
            reason = str(error).splitlines()[0]
            if time.monotonic() - start >= self.patience:
                raise Stalled(f"{silence}: {reason}") from None
            message = f"rank 0 went away{self._where} during `abreast.init()` ({reason})."
            raise RankFailed(message, 0) from None
        finally:
            done.set()

    def _open_store(self, placement: Placement) -> dist.Store:
        address, port = placement.address, placement.port
        assert address is not None and port is not None
        timeout = timedelta(seconds=self.patience)
        # A script may have replaced the supervisor's variables, to meet ranks that are not its.
        if placement.launcher == PLAIN.name and is_loopback(address):
            self.files = private_files.inherited()
        if self.files is not None:
            self._where = " on this host"
            store = dist.FileStore(self.files.store_path, -1)
            store.set_timeout(timeout)
            return store
        spans_hosts = placement.local_size not in (None, self.size)
        if self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            # Loopback is left only where the launcher says that some ranks are elsewhere.
            if is_loopback(address) and placement.local_size is None:
                self._advice = (
                    f" With MASTER_ADDR={address}, rank 0 hears only ranks of its own host that "
                    f"use that address. For others, give it MASTER_ADDR={socket.gethostname()} too."
                )
            return dist.TCPStore(
                address,
                port,
                is_master=True,
                timeout=timeout,
                wait_for_workers=False,
                master_listen_fd=listen_for_store("" if spans_hosts else address, port).detach(),
            )
        # TCPStore would retry too, but slowly, and with a stack trace for each attempt.
        if not is_loopback(address):
            self._advice = " If rank 0 is up, its own MASTER_ADDR must be that too, not localhost."
        elif placement.local_size != self.size:
            self._advice = " If rank 0 is on another host, set MASTER_ADDR to that host's name."
        self._wait(lambda: None if is_listening(address, port) else 0)
        self._advice = ""
        return dist.TCPStore(address, port, timeout=timeout)
