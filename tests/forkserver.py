"""Starts ranks by forking from a process that has torch imported, which saves seconds each.

The ranks are real processes under the real supervisor. Only their first moments differ.
"""

import atexit
import fcntl
import os
import pickle
import select
import signal
import socket
import subprocess
import sys


class ForkServer:
    def __init__(self):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", __file__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                # On a busy machine, threads that spin can make a test many times slower.
                env={"OMP_WAIT_POLICY": "PASSIVE", **os.environ},
            )

    def start(self, request):
        read, write = os.pipe()
        numbers = [1, 2, *request.descriptors]
        message = pickle.dumps((request.arguments, dict(request.environment), numbers, os.getcwd()))
        sent = [write, request.stdout, request.stderr, *request.descriptors]
        socket.send_fds(self._socket, [message], sent)
        os.close(write)
        return Forked(read)

    def close(self):
        self._socket.close()
        self.process.wait()


class Forked:
    def __init__(self, status):
        self._status, self._code = status, None
        self.pid = int(os.read(status, 16))

    def poll(self):
        if self._code is None and select.select([self._status], [], [], 0)[0]:
            self.wait()
        return self._code

    def wait(self):
        if self._code is None:
            self._code = int(os.read(self._status, 16))
            os.close(self._status)
        return self._code


def become_rank(arguments, environment, numbers, folder, descriptors):
    import torch

    from abreast.launch import rank

    spare = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, 512) for descriptor in descriptors]
    os.closerange(3, 512)
    for descriptor, number in zip(spare, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    torch.seed()
    code = 1
    try:
        code = rank.main(arguments)
    except SystemExit as exit:
        code = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
    finally:
        atexit._run_exitfuncs()
        os._exit(code)


def serve(connection):
    import gc
    import tempfile

    # What torch keeps there while it is imported belongs to this server, and to no test.
    tempfile.tempdir = os.path.dirname(os.environ.get("TMPDIR", "")) or None

    import hypothesis.strategies  # noqa: F401
    import pytest  # noqa: F401
    import torch._dynamo
    import torch._inductor.config  # noqa: F401

    import abreast.launch.rank
    import abreast.session  # noqa: F401

    tempfile.tempdir = None
    gc.freeze()
    statuses = {}
    wake, alarm = os.pipe()
    os.set_blocking(alarm, False)
    signal.set_wakeup_fd(alarm)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        if wake in select.select([connection, wake], [], [])[0]:
            os.read(wake, 4096)
            for pid in list(statuses):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    os.write(statuses[pid], b"%16d" % os.waitstatus_to_exitcode(status))
                    os.close(statuses.pop(pid))
            continue
        message, descriptors, _, _ = socket.recv_fds(connection, 2**17, 16)
        if not message:
            return
        status, *descriptors = descriptors
        if (pid := os.fork()) == 0:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            connection.close()
            os.setsid()
            os.write(status, b"%16d" % os.getpid())
            become_rank(*pickle.loads(message), descriptors)
        statuses[pid] = status
        for descriptor in descriptors:
            os.close(descriptor)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
