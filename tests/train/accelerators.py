"""Send CPU ranks down the code paths of GPUs. The backend is then gloo in place of NCCL."""

from contextlib import contextmanager
from unittest import mock

from abreast.comm.rendezvous import connection
from abreast.runtime import readback


@contextmanager
def as_on_gpus():
    start = connection.Connection._start_default_group
    with (
        mock.patch.object(readback, "runs_ahead", lambda device: True),
        mock.patch.object(connection.Connection, "_start_default_group", lambda *a: start(*a) or 1),
    ):
        yield


def as_if_on_gpus(fn, *args):
    with as_on_gpus():
        return fn(*args)
