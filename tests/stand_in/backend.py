"""The device's `torch.distributed` backend: gloo, on the device's memory."""

import time
from collections import Counter
from datetime import timedelta

import torch
import torch.distributed as dist

from stand_in import BACKEND, DEVICE, device

collectives = Counter()
"""How many of each kind this process has made on the device."""

patience = None
"""NCCL lets the host run ahead of a collective that never ends, until it waits for the device.
Here the host waits for each, since later kernels run at once. With this set it waits only so many
seconds, and then goes on with the device blocked until the group is aborted."""


class _Work(dist.Work):
    def __init__(self, work, result):
        super().__init__()
        self._work, self._result = work, result

    def is_completed(self):
        # When a peer dies gloo fails, but a kernel of NCCL's spins on.
        if not self._work.is_completed():
            return False
        try:
            return self._work.wait()
        except RuntimeError:
            return False

    def wait(self, timeout=None):
        is_blocked, start = device.variable("is_blocked"), time.monotonic()
        while not is_blocked.value:
            try:
                return self._work.wait(timedelta(seconds=0.05))
            except RuntimeError:
                time.sleep(0.01)
            is_blocked.value = patience is not None and time.monotonic() - start > patience
        return True

    def get_future(self):
        self.wait()
        future = torch.futures.Future()
        future.set_result(self._result)
        return future


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._store = store
        self._gloo = dist.ProcessGroupGloo(store, rank, size, max(timeout, timedelta(hours=1)))
        for kind in ("cpu", DEVICE):
            self._register_backend(torch.device(kind), self.BackendType.CUSTOM, self._gloo)

    def getBackendName(self):
        return BACKEND

    def get_group_store(self):
        return self._store

    def abort(self):
        print(f"{BACKEND} is aborted on rank {self.rank()}", flush=True)
        device.variable("is_blocked").value = False

    def _start(self, kind, *arguments):
        def on_host(value):
            if isinstance(value, list):
                return list(map(on_host, value))
            if not torch.is_tensor(value) or value.is_cpu:
                return value
            assert value.device.index == torch.accelerator.current_device_index()
            assert value.is_contiguous()
            seen.append(value)
            return device.on_host(value)

        seen = []
        work = getattr(self._gloo, kind)(*map(on_host, arguments))
        collectives[kind] += bool(seen)
        return _Work(work, arguments[0])

    def allreduce(self, tensors, opts):
        return self._start("allreduce", tensors, opts)

    def broadcast(self, tensors, opts):
        return self._start("broadcast", tensors, opts)

    def allgather(self, outputs, inputs, opts):
        return self._start("allgather", outputs, inputs, opts)

    def all_gather_single(self, output, own, opts):
        return self.allgather([list(output.view(self.size(), -1))], [own.view(-1)], opts)

    def reduce_scatter_single(self, own, whole, opts):
        return self._start("_reduce_scatter_base", own, whole, opts)

    def all_to_all_single(self, received, sent, expected, lengths, opts):
        return self._start("alltoall_base", received, sent, expected, lengths, opts)

    def barrier(self, opts):
        return self._gloo.barrier()


def register():
    dist.Backend.register_backend(BACKEND, ProcessGroup, devices=[DEVICE, "cpu"])
