"""Keep several jobs alive at once, each in processes of its own, and let them take turns.

In one process, each library's hooks, threads and heap would weigh on the others. The processes
are forked from a server that has torch imported, and get the variables that torchrun sets.
"""

from __future__ import annotations

import multiprocessing
import os
import resource
import socket
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.synchronize import Barrier
from typing import Any, NamedTuple

import psutil
import torch

from benchmarks.timing import in_turns

Step = Callable[[], object]

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if psutil.LINUX else "lo0"}

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "torch._dynamo"])
_PATIENCE = 600
_QUIET = 0.01  # Seconds in which the last job's threads stop spinning.


class Rival(NamedTuple):
    prepare: Callable[[], Step]
    """Runs in each process, and returns the function to time. It must be picklable."""
    ranks: int = 2
    cores: int = 2
    """Divided among the ranks, as torch's threads."""
    device: str = "cpu"


def spare_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


class Job:
    """The processes of one rival. They sleep between calls."""

    def __init__(self, rival: Rival) -> None:
        port = spare_port()
        self._barrier = _CONTEXT.Barrier(rival.ranks)
        self._pipes: list[Connection] = []
        self.processes: list[psutil.Process] = []
        for rank in range(rival.ranks):
            ours, theirs = _CONTEXT.Pipe()
            arguments = rival, rank, port, self._barrier, theirs
            process = _CONTEXT.Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self.processes.append(psutil.Process(process.pid))
        try:
            self.footprint = max(self._answers())
            """The bytes that a rank held before it prepared anything."""
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> Job:
        return self

    def __exit__(self, *_: object) -> None:
        # All stop before any ends, so that none reports the loss of another.
        ranks = list(filter(psutil.Process.is_running, self.processes))
        everyone = ranks + [worker for rank in ranks for worker in rank.children()]
        for act in (psutil.Process.suspend, psutil.Process.kill):
            for process in everyone:
                with suppress(psutil.NoSuchProcess):
                    act(process)

    def ask(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Return `function(step, *arguments)` from each rank. They all start it together."""
        for pipe in self._pipes:
            pipe.send((function, arguments))
        return self._answers()

    def time(self, calls: int) -> float:
        """Return the slowest rank's seconds per call."""
        time.sleep(_QUIET)
        return max(self.ask(_burst, calls)) / calls

    def peak(self) -> int:
        """Return the most bytes that any rank has had resident, shared memory included."""
        return max(self.ask(_peak))

    def _answers(self) -> list[Any]:
        answers: dict[Connection, Any] = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in answers]:
            if not (ready := wait(waiting, _PATIENCE)):
                raise TimeoutError(f"a rank has not answered for {_PATIENCE} s")
            answers[ready[0]], failure = ready[0].recv()
            if failure:
                raise RuntimeError(f"rank {self._pipes.index(ready[0])} failed:\n{failure}")
        return [answers[pipe] for pipe in self._pipes]


@contextmanager
def started(rivals: Mapping[str, Rival]) -> Iterator[dict[str, Job]]:
    with ExitStack() as stack:
        yield {name: stack.enter_context(Job(rival)) for name, rival in rivals.items()}


def take_turns(rivals: Mapping[str, Rival], rounds: int, seconds: float) -> dict[str, list[float]]:
    """Return each rival's seconds per step in each round."""
    with started(rivals) as jobs:
        return in_turns({name: job.time for name, job in jobs.items()}, rounds, seconds)


def _serve(rival: Rival, rank: int, port: int, barrier: Barrier, pipe: Connection) -> None:
    threads = max(1, rival.cores // rival.ranks)
    os.environ.update(LOOPBACK, OMP_NUM_THREADS=str(threads), ABREAST_DEVICE=rival.device)
    if rival.ranks > 1:
        os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
        os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(rival.ranks)))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.dup2(2, 1)  # Greetings of libraries stay out of the tables.
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    try:
        answer = psutil.Process().memory_info().rss
        step = rival.prepare()
        while True:
            pipe.send((answer, None))
            function, arguments = pipe.recv()
            barrier.wait()
            answer = function(step, *arguments)
    except Exception:
        pipe.send((None, traceback.format_exc()))
        pipe.recv()


def _peak(step: Step) -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)


def _burst(step: Step, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        step()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start
