"""Start torch's default process group, or adopt the one that the script started."""

from __future__ import annotations

import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from abreast.comm.backends.distributed import Accelerator
from abreast.comm.rendezvous.store import Rendezvous
from abreast.comm.watchdog import abort
from abreast.comm.watchdog.heartbeat import Heartbeat
from abreast.errors import ConfigError, warn
from abreast.runtime.device import backend_for, identify

# The watchdog knows who is late, so it must speak before the backend's own timeout ends a rank.
_SECONDS_FOR_THE_WATCHDOG = 60
_TRIAL_LENGTH = 2**18


class DefaultGroup:
    """The group that other libraries use, and that carries tensors on an accelerator."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self._is_ours = False
        self._accelerator: Accelerator | None = None

    def start(
        self, rendezvous: Rendezvous, size: int, device: torch.device, backend: str | None
    ) -> Accelerator | None:
        """Return the backend that reduces tensors on `device`, if the group can."""
        native = backend_for(device)
        # NCCL needs a GPU for each rank. Ranks that share one go through the host.
        distinct = rendezvous.ask(
            native and f"{socket.gethostname()} {identify(device)}",
            lambda hardware: [all(hardware) and len(set(hardware)) == size] * size,
        )
        if not dist.is_initialized():
            backend = backend or (f"cpu:gloo,{device.type}:{native}" if distinct else "gloo")
            is_native = distinct and str(native) in backend.lower()
            seconds = rendezvous.patience + _SECONDS_FOR_THE_WATCHDOG * is_native
            dist.init_process_group(
                backend,
                store=dist.PrefixStore("default", rendezvous.store),
                rank=rendezvous.rank,
                world_size=size,
                timeout=timedelta(seconds=seconds),
                device_id=device if is_native else None,
            )
            self._is_ours = True
        # Not `get_backend`, which says "undefined" for a group that was started with no name.
        if distinct and f"{device.type}:{native}" in dist.get_backend_config().split(","):
            self._accelerator = Accelerator(device, self._heartbeat)
            _try_out(self._accelerator, str(native))
        elif device.type != "cpu" and rendezvous.rank == 0:
            warn(_through_the_host(device, native, distinct))
        return self._accelerator

    def close(self, *, is_healthy: bool) -> None:
        if not dist.is_initialized():
            return
        if self._accelerator and (not is_healthy or self._heartbeat.device_is_in_a_collective()):
            abort.collectives()
        elif is_healthy and self._is_ours:
            dist.destroy_process_group()


def _try_out(accelerator: Accelerator, name: str) -> None:
    """NCCL connects and takes its buffers at the first sum. Let that be while memory is free."""
    row = torch.ones(_TRIAL_LENGTH, device=accelerator.device)
    accelerator.reduce(row, row, "sum", 1.0)
    if not torch.all(row == accelerator.size):
        raise ConfigError(
            f"{name} gave a wrong sum on {accelerator.device} in `abreast.init()`, so the link "
            "between the devices is faulty. For NCCL, run with NCCL_DEBUG=INFO to see which link "
            "it uses, and with NCCL_P2P_DISABLE=1 to try another."
        )


def _through_the_host(device: torch.device, native: str | None, distinct: bool) -> str:
    if native is None:
        reason = f"This build of torch has no backend for {device.type} devices."
    elif not distinct:
        reason = f"{native} needs a device for each rank, and some ranks share one or have none."
    else:
        reason = (
            f"torch's default group was started with {dist.get_backend_config()!r}. Start it with "
            f"{native!r}, or leave that to `abreast.init()`."
        )
    return f"tensors on {device.type} travel through the host's memory, which is slow. {reason}"
