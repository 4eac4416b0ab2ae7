"""Load in worker processes, through torch's `DataLoader`."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, get_worker_info

from abreast.errors import ConfigError

_PR_SET_PDEATHSIG = 1


class _Preparation(NamedTuple):
    """Runs first in each worker."""

    dataset: Any
    users: Callable[[int], None] | None
    dies_with_parent: bool

    def __call__(self, worker: int) -> None:
        # Slurm signals workers too, but they must keep loading until the checkpoint. torch ends
        # a worker that will not stop with SIGTERM, so that one is told apart by its sender.
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        if hasattr(signal, "sigwaitinfo"):
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            threading.Thread(target=_obey_only_parent, args=[os.getppid()], daemon=True).start()
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if self.dies_with_parent and sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # Users reach their dataset this way, and would find our wrapper.
        vars(get_worker_info())["dataset"] = self.dataset
        if self.users is not None:
            self.users(worker)


def _obey_only_parent(parent: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    os._exit(0)


class _Orders:
    """A sampler whose content is set anew for each epoch."""

    def __init__(self) -> None:
        self.content: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.content)


def _unchanged(item: Any) -> Any:
    return item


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
        loader.sampler.content = orders  # type: ignore[union-attr]
        try:
            yield from loader
        finally:
            self._idle = [loader]

    def _make(self) -> DataLoader[Any]:
        # The kernel ties a child to the thread that forked it, and only the main one lasts.
        lasting = threading.current_thread() is threading.main_thread()
        ours = {
            "batch_size": None,
            "sampler": _Orders(),
            "collate_fn": _unchanged,
            # Or it would draw from the generator that the ranks keep in common.
            "generator": torch.Generator(),
            "worker_init_fn": _Preparation(
                self._dataset, self._options.get("worker_init_fn"), lasting
            ),
        }
        return DataLoader(self._task, **(self._options | ours))
