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
from functools import partial
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader, get_worker_info

from abreast.errors import ConfigError
from abreast.runtime.introspection import use_sockets_without_files

_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.5
_PREEMPTION = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_END: int | None = getattr(signal, "SIGRTMAX", None)
"""What a rank sends its workers in place of SIGTERM, which they ignore."""


@dataclass
class _Preparation:
    """Runs first in each worker."""

    dataset: Any
    users: Callable[[int], None] | None
    rank_pid: int
    dies_with_parent: bool

    def __call__(self, worker: int) -> None:
        # Slurm signals workers too, but they must keep loading until the checkpoint. A handler that
        # does nothing is not passed on to programs that they start, as a mask or SIG_IGN would be.
        if _END is None:
            for number in _PREEMPTION[1:]:  # SIGTERM is then the only way to end a worker.
                signal.signal(number, _do_nothing)
        else:
            signal.pthread_sigmask(signal.SIG_BLOCK, [_END])
            for number in _PREEMPTION:
                signal.signal(number, _do_nothing)
                signal.siginterrupt(number, False)
                os.register_at_fork(after_in_child=partial(signal.signal, number, signal.SIG_DFL))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _PREEMPTION)
            threading.Thread(target=_serve_only, args=[self.rank_pid, _END], daemon=True).start()
        if sys.platform == "linux":
            if self.dies_with_parent:
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            use_sockets_without_files()
        # Users reach their dataset this way, and would find our wrapper.
        object.__setattr__(get_worker_info(), "dataset", self.dataset)  # It is frozen.
        if self.users is not None:
            self.users(worker)


def _do_nothing(number: int, frame: object) -> None:
    pass


def _serve_only(rank_pid: int, end: int) -> None:
    """End this worker when its rank says so, or is gone."""
    with suppress(psutil.NoSuchProcess):
        rank = psutil.Process(rank_pid)
        while rank.status() != psutil.STATUS_ZOMBIE:
            if signal.sigtimedwait([end], _POLL_SECONDS) is not None:
                break
    os._exit(0)


def _start(loader: DataLoader[Any]) -> Iterator[Any]:
    """Start the workers, deaf to preemption from their first instant if they are forked."""
    if not loader.num_workers or _END is None:
        return iter(loader)
    context = loader.multiprocessing_context or multiprocessing
    # Other methods start servers, which would pass the mask on to processes that are not ours.
    deaf_to = [*_PREEMPTION, _END] if context.get_start_method() == "fork" else []
    others = set(multiprocessing.active_children())
    before = signal.pthread_sigmask(signal.SIG_BLOCK, deaf_to)
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        for worker in set(multiprocessing.active_children()) - others:
            # torch and multiprocessing both end a worker through this, and have no hook for it.
            vars(worker)["_popen"].terminate = partial(_end, worker.pid, _END)


def _end(pid: Any, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)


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
        self.prefetched = self.count * (self._idle[0].prefetch_factor or 0)
        """At most how many orders are taken before their results are asked for."""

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
