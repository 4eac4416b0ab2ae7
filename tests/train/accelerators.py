"""Send CPU ranks down some code paths of GPUs, with gloo in NCCL's place.

This needs no compiler, and so runs with any torch. `tests/gpu` has a device of its own.
"""

from contextlib import contextmanager
from unittest import mock

import torch

from abreast.comm.backends.distributed import Accelerator
from abreast.comm.rendezvous.default_group import DefaultGroup
from abreast.runtime import readback


@contextmanager
def as_on_gpus():
    start, cpu = DefaultGroup.start, torch.device("cpu")

    def start_on_cpu(self, *arguments):
        start(self, *arguments)
        return Accelerator(cpu, self._heartbeat)

    with (
        mock.patch.object(readback, "runs_ahead", lambda device: True),
        mock.patch.object(DefaultGroup, "start", start_on_cpu),
    ):
        yield


def as_if_on_gpus(fn, *args):
    with as_on_gpus():
        return fn(*args)
