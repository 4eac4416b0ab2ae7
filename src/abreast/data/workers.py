"""Load in worker processes, through torch's `DataLoader`."""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader, get_worker_info

from abreast.errors import ConfigError
from abreast.runtime.introspection import use_sockets_without_files

_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.5


@dataclass
class _Preparation:
    """Runs first in each worker."""

    dataset: Any
    users: Callable[[int], None] | None
    rank_pid: int
    dies_with_parent: bool

    def __call__(self, worker: int) -> None:
        # Slurm signals workers too, but they must keep loading until the checkpoint. torch ends
        # a worker that will not stop with SIGTERM, so that one is told apart by its sender.
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        if hasattr(signal, "sigwaitinfo"):
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            # For any thread that is there already. SIG_IGN would lose a signal that is pending.
            signal.signal(signal.SIGTERM, lambda number, frame: None)
            threading.Thread(target=_serve_only, args=[self.rank_pid], daemon=True).start()
        if sys.platform == "linux":
            if self.dies_with_parent:
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            use_sockets_without_files()
        # Users reach their dataset this way, and would find our wrapper.
        object.__setattr__(get_worker_info(), "dataset", self.dataset)  # It is frozen.
        if self.users is not None:
            self.users(worker)


def _serve_only(rank_pid: int) -> None:
    """End this worker when its rank says so, or is gone."""
    with suppress(psutil.NoSuchProcess):
        rank = psutil.Process(rank_pid)
        while rank.status() != psutil.STATUS_ZOMBIE:
            received = signal.sigtimedwait([signal.SIGTERM], _POLL_SECONDS)
            if received is not None and received.si_pid == rank_pid:
                break
    os._exit(0)


def _start(loader: DataLoader[Any]) -> Iterator[Any]:
    """Start the workers, deaf to preemption from their first instant if they are forked."""
    context = loader.multiprocessing_context or multiprocessing
    method = context.get_start_method() if loader.num_workers else None
    # Other methods start servers, which would pass the mask on to processes that are not ours.
    if method != "fork" or not hasattr(signal, "sigwaitinfo"):
        return iter(loader)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _Orders:
    """A sampler whose content is set anew for each epoch."""

    def __init__(self) -> None:
        self.content: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.content)


def _unchanged(item: Any) -> Any:
    return item


def loading_device(device: torch.device, options: dict[str, Any]) -> torch.device:
    """Return the device whose generator a dataset can draw from. A forked worker can use none."""
    return torch.device("cpu") if options.get("num_workers") else device


class Workers:
    """Works out `task[order]` for each order, in order. `task` reads the user's `dataset`."""

    def __init__(self, task: Any, dataset: Any, options: dict[str, Any]) -> None:
        if not options.get("in_order", True):
            raise ConfigError("in_order=False would make the order depend on timing: leave it out.")
        if options.get("generator") is not None:
            raise ConfigError("world.loader takes `seed=` in place of `generator=`.")
        self._task, self._dataset, self._options = task, dataset, options
        self.count: int = options.get("num_workers", 0)
        try:
            self._idle = [self._make()]
        except (TypeError, ValueError) as error:
            problem = str(error).removeprefix("DataLoader.__init__() ")
            raise ConfigError(f"world.loader: {problem}") from None

    def load(self, orders: Iterable[Any]) -> Generator[Any, None, None]:
        if not self.count and not self._options.get("pin_memory"):
            yield from map(self._task.__getitem__, orders)
            return
        # Persistent workers serve one iteration at a time. A second one meanwhile gets its own.
        loader = self._idle.pop() if self._idle else self._make()
        loader.sampler.content = orders  # type: ignore[attr-defined]
        # The kernel ties a child to the thread that forked it, and only the main one lasts.
        lasting = threading.current_thread() is threading.main_thread()
        users = self._options.get("worker_init_fn")
        loader.worker_init_fn = _Preparation(self._dataset, users, os.getpid(), lasting)
        try:
            yield from _start(loader)
        finally:
            self._idle = [loader]

    def _make(self) -> DataLoader[Any]:
        ours: dict[str, Any] = {
            "batch_size": None,
            "sampler": _Orders(),
            "collate_fn": _unchanged,
            # Or it would draw from the generator that the ranks keep in common.
            "generator": torch.Generator(),
        }
        return DataLoader(self._task, **(self._options | ours))
