"""How ranks first find each other: through a key-value store, with no pickles and no silence."""

from __future__ import annotations

import hmac
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from abreast.cluster.placement import Placement
from abreast.comm.watch import TICK
from abreast.comm.watch.watchdog import give_up, report_after, say
from abreast.errors import ConfigError, RankFailed, Stalled, call_site, name_ranks
from abreast.launch import link

# Processes start seconds apart even when all is well.
_LEAST_PATIENCE = 10.0
_POLL_SECONDS = 0.005
_SECONDS_FOR_THE_STORE = 2.0


class Meeting:
    """Returns once rank 0 knows of this rank. `store` then holds this run's keys alone.

    Whoever reaches the store can write to it, so what `gather` carries is signed with `secret`.
    """

    def __init__(
        self, placement: Placement, timeout: float, adopted: dist.Store | None, secret: bytes
    ) -> None:
        self.keep_waiting: Callable[[], None] = lambda: None
        """Raises if there is no point in waiting on. The watchdog's, once there is one."""
        self._secret = secret
        self.rank, self.size = placement.rank, placement.size
        self.patience = max(timeout, _LEAST_PATIENCE)
        self._where = f" at {placement.address}:{placement.port}" if placement.address else ""
        self._rounds = 0
        self._unanswered = 0.0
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

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's `value`, by way of JSON."""
        self._rounds += 1
        key = f"round/{self._rounds}"
        with self._blaming_rank_0():
            if self.rank == 0:
                return self._collect(key, value)
            self._write(f"{key}/{self.rank}", value)
            # Rank 0 knows who is missing, and says so sooner.
            self._wait(lambda: [] if self.store.check([key]) else [0], slack=self.patience)
            answer: list[Any] | str = self._read(key)
        if isinstance(answer, str):
            raise Stalled(answer)
        return answer

    def _collect(self, key: str, own: Any) -> list[Any]:
        values = {0: own}
        answered: set[bytes] = set()

        def missing() -> list[int]:
            for rank in range(self.size):
                if rank not in values and self.store.check([f"{key}/{rank}"]):
                    values[rank] = self._read(f"{key}/{rank}")
                # Also for a rank that is here: a second process that claims it must learn so.
                if self._rounds == 1 and self._shared.check([f"hello/{rank}"]):
                    for token in set(self._shared.get(f"hello/{rank}").split()) - answered:
                        self._shared.set(f"reply/{token.decode(errors='replace')}", self._prefix)
                        answered.add(token)
            return [rank for rank in range(self.size) if rank not in values]

        try:
            self._wait(missing)
        except Stalled as error:
            self._write(key, str(error))
            raise
        everyone = [values[rank] for rank in range(self.size)]
        self._write(key, everyone)
        return everyone

    def _write(self, key: str, value: Any) -> None:
        text = json.dumps(value)
        self.store.set(key, f"{self._signature(key, text.encode())} {text}")

    def _read(self, key: str) -> Any:
        signature, _, text = self.store.get(key).partition(b" ")
        if not hmac.compare_digest(signature, self._signature(key, text).encode()):
            raise ConfigError(
                f"a message in `abreast.init()` was not signed with rank {self.rank}'s secret, and "
                f"was not read. Set {link.SECRET} to the same value on every rank, or on none."
            )
        return json.loads(text)

    def _signature(self, key: str, text: bytes) -> str:
        return hmac.digest(self._secret, f"{self._prefix}/{key} ".encode() + text, "sha256").hex()

    def _greet(self) -> str:
        token = secrets.token_hex(8)
        self._shared.append(f"hello/{self.rank}", f"{token} ")  # type: ignore[attr-defined,unused-ignore]
        self._wait(lambda: [] if self._shared.check([f"reply/{token}"]) else [0])
        return self._shared.get(f"reply/{token}").decode()

    def _wait(self, missing: Callable[[], list[int]], slack: float = 0.0) -> None:
        waited, before, has_warned = 0.0, None, slack > 0 or self.rank > 1
        while late := missing():
            self._unanswered = 0.0
            self.keep_waiting()
            if late != before:
                waited, before = 0.0, late
            problem = (
                f"{name_ranks(late)} did not arrive at `abreast.init()` ({call_site()}) "
                f"in {{:g}} s. The {self.size} ranks meet{self._where or ' in the existing group'}."
            )
            if waited >= self.patience + slack:
                raise Stalled(problem.format(self.patience))
            if waited >= report_after(self.patience) and not has_warned:
                has_warned = True
                say(problem.format(report_after(self.patience)) + " Still waiting.")
            start = time.monotonic()
            time.sleep(_POLL_SECONDS if waited < 1 else 10 * _POLL_SECONDS)
            waited += min(time.monotonic() - start, 0.5)  # Time spent suspended does not count.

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

        threading.Thread(target=guard, name="abreast meeting", daemon=True).start()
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
        if self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            return dist.TCPStore(
                address,
                port,
                is_master=True,
                timeout=timeout,
                wait_for_workers=False,
                master_listen_fd=_listen(address, port).detach(),
            )
        # TCPStore would retry too, but slowly, and with a stack trace for each attempt.
        self._wait(lambda: [] if _answers(address, port) else [0])
        return dist.TCPStore(address, port, timeout=timeout)


def _answers(address: str, port: int) -> bool:
    try:
        with socket.create_connection((address, port), timeout=1) as probe:
            return bool(probe.getsockname() != probe.getpeername())
    except OSError:
        return False


def listen_for(address: str, port: int) -> socket.socket:
    """Listen on loopback alone if `address` is loopback, and otherwise on every interface."""
    if address == "localhost" or address.startswith("127."):
        return socket.create_server((address, port), backlog=socket.SOMAXCONN)
    both = address != "::1" and socket.has_dualstack_ipv6()
    return socket.create_server(
        (address if address == "::1" else "", port),
        family=socket.AF_INET6 if both or address == "::1" else socket.AF_INET,
        dualstack_ipv6=both,
        backlog=socket.SOMAXCONN,
    )


def _listen(address: str, port: int) -> socket.socket:
    # Left to itself, TCPStore listens on every interface, whatever address it is given.
    try:
        if link.is_supervised():
            reserved = socket.socket(fileno=int(os.environ.pop(link.STORE_SOCKET)))
            if reserved.getsockname() == (address, port):
                reserved.listen(socket.SOMAXCONN)
                return reserved
            reserved.close()
        return listen_for(address, port)
    except OSError as error:
        raise ConfigError(
            f"rank 0 cannot listen on port {port} ({error.strerror}). If another job has it, set "
            "MASTER_PORT to a free one. If this job does, several processes claim to be rank 0."
        ) from None
