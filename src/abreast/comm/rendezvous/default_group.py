"""Start torch's default process group, or adopt the one that the script started."""

from __future__ import annotations

import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from abreast.comm.backends.distributed import Accelerator
from abreast.comm.rendezvous.store import Rendezvous
from abreast.comm.watchdog.heartbeat import Heartbeat
from abreast.runtime.device import backend_for, identify


class DefaultGroup:
    """The group that other libraries use, and that carries tensors on an accelerator."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self._is_ours = False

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
            dist.init_process_group(
                backend or (f"cpu:gloo,{device.type}:{native}" if distinct else "gloo"),
                store=dist.PrefixStore("default", rendezvous.store),
                rank=rendezvous.rank,
                world_size=size,
                timeout=timedelta(seconds=rendezvous.patience),
            )
            self._is_ours = True
        return Accelerator(device) if distinct and str(native) in dist.get_backend() else None

    def close(self, *, is_healthy: bool) -> None:
        if is_healthy and self._is_ours and dist.is_initialized():
            dist.destroy_process_group()
