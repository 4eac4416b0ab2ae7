"""On every rank: compute and exchange as training would, check the results, and time it."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from abreast import settings
from abreast.comm import objects, reductions
from abreast.comm.fingerprint import Call
from abreast.comm.rendezvous.connection import Connection
from abreast.comm.scope import Scope
from abreast.insight.doctor.facts import Rank, Trial, look_at_host
from abreast.runtime.device import identify, parse_device

_DOCTOR = Call("abreast doctor")
_LARGE = 2**22
_SECONDS_EACH = 0.5
_MOST_REPEATS = 50
_SIDES = 256, 512, 1024, 2048, 4096
_BUSY_SECONDS = 3e-4


def run_trial(connection: Connection, warnings: list[str]) -> Trial:
    """`warnings` are those that this rank got as it connected."""
    scope, device = connection.scope, connection.scope.device
    torch.set_num_threads(1)
    latency, is_small_right = _time_sum(scope, 1)
    seconds, is_large_right = _time_sum(scope, _LARGE)
    own = Rank(
        look_at_host(),
        connection.cores,
        device.type,
        torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        identify(device),
        parse_device(settings.variable("ABREAST_DEVICE")) is not None,
        _operations_a_second(device),
        _default_group_is_right(connection) and is_small_right and is_large_right,
        warnings,
    )
    return Trial(
        objects.all_gather(scope.world, _DOCTOR, own),
        connection.transport,
        latency,
        4 * _LARGE / seconds,
        connection.is_compiled,
    )


def _time_sum(scope: Scope, length: int) -> tuple[float, bool]:
    # Whole numbers that differ by place and by rank, and that float32 adds exactly.
    places = (torch.arange(length, device=scope.device) % 251).float()
    own, total = places + scope.rank % 7, torch.empty_like(places)

    def add_up() -> None:
        reductions.reduce(scope, own, "sum", total)

    once = max(objects.all_gather(scope.world, _DOCTOR, _seconds(add_up, scope.device)))
    repeats = max(2, min(_MOST_REPEATS, int(_SECONDS_EACH / once)))
    seconds = statistics.median(_seconds(add_up, scope.device) for _ in range(repeats))
    expected = places * scope.size + sum(rank % 7 for rank in range(scope.size))
    return max(objects.all_gather(scope.world, _DOCTOR, seconds)), torch.equal(total, expected)


def _default_group_is_right(connection: Connection) -> bool:
    """Other libraries use torch's group, which has connections of its own."""
    count = torch.ones((), device=connection.scope.device)
    with connection.scope.heartbeat.waiting_in(_DOCTOR):
        dist.all_reduce(count)
        return count.item() == connection.size


def _operations_a_second(device: torch.device) -> float:
    """Multiply matrices that are just large enough to keep the device busy."""
    for side in _SIDES:
        product = partial(torch.matmul, *[torch.ones(side, side, device=device)] * 2)
        if min(_seconds(product, device) for _ in range(3)) > _BUSY_SECONDS:
            break
    return 2 * side**3 / min(_seconds(product, device) for _ in range(20))


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start
