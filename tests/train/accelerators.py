"""Send CPU ranks down the code paths of GPUs. The backend is then gloo in place of NCCL."""

from contextlib import contextmanager
from unittest import mock

import torch

from abreast.comm.backends.distributed import Accelerator
from abreast.comm.rendezvous.default_group import DefaultGroup
from abreast.runtime import readback


@contextmanager
def as_on_gpus():
    start, cpu = DefaultGroup.start, torch.device("cpu")
    with (
        mock.patch.object(readback, "runs_ahead", lambda device: True),
        mock.patch.object(DefaultGroup, "start", lambda *a: start(*a) or Accelerator(cpu)),
    ):
        yield


def as_if_on_gpus(fn, *args):
    with as_on_gpus():
        return fn(*args)
