"""Only the ranks import the trainers. They fork from one process that has done so, once."""

import os
import socket
import subprocess
import sys
from importlib import import_module
from unittest import mock

import pytest

import forkserver
from abreast.launch.call import call_on_ranks

collect_ignore_glob = ["*_jobs.py"]  # The search for doctests would import them, dtype and all.

PRELOAD = """
import runpy, sys
import lightning, peft, transformers.models.gpt2.modeling_gpt2, transformers.trainer_seq2seq
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


class TrainersServer(forkserver.ForkServer):
    def __init__(self):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", PRELOAD, forkserver.__file__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env={**os.environ, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"},
            )


@pytest.fixture(scope="session")
def job():
    """Return what runs `module.function` of this folder on `n` ranks."""

    def call(name, arguments):
        module, function = name.split(".")
        return getattr(import_module(f"tests.integrations.{module}"), function)(*arguments)

    def run(name, *arguments, n):
        with mock.patch.dict(os.environ, ABREAST_DEVICE="cpu", OMP_NUM_THREADS="1"):
            return call_on_ranks(call, (name, arguments), n, server.start)

    server = TrainersServer()
    yield run
    server.close()
