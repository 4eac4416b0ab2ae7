"""Groups whose ranks are threads of this process, over the real backends."""

import mmap
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist

from abreast.comm.backends import barrier, compiled
from abreast.comm.backends.distributed import Gloo
from abreast.comm.backends.hierarchy import Hierarchy
from abreast.comm.backends.shared import Layout, SharedMemory
from abreast.comm.backends.stream import HostStream
from abreast.comm.group import Group
from abreast.comm.watchdog.heartbeat import Heartbeat

SECONDS = 60
BACKENDS = ["python", "compiled", "gloo", "hierarchy"]
every_backend = pytest.mark.parametrize("backend", BACKENDS)


def arena(ranks):
    memory = mmap.mmap(-1, Layout(ranks).size)
    barrier.prepare(memory, ranks)
    return memory


def on_threads(fn, *, n, backend="python", bucket_bytes=None):
    """Return each rank's `fn(group)`. A hierarchy has two hosts: of even and of odd ranks."""
    module = compiled.load() if backend == "compiled" else None
    if backend == "compiled" and module is None:
        pytest.skip("exchange.c is not compiled")
    hosts = [list(range(n))] if backend != "hierarchy" else [[*range(k, n, 2)] for k in range(2)]
    arenas = {(purpose, host[0]): arena(len(host)) for host in hosts for purpose in "ab"}
    store, failures, deadline = dist.HashStore(), [], time.monotonic() + SECONDS

    def keep_waiting():
        assert not failures and time.monotonic() < deadline, "another rank did not come"

    def rank_main(rank):
        closers, heartbeat = [], Heartbeat()
        heartbeat.keep_waiting = keep_waiting

        def connect(purpose):
            def among(ranks):
                prefixed = dist.PrefixStore(f"{purpose}{ranks}", store)
                place, patience = (ranks.index(rank), len(ranks)), timedelta(seconds=SECONDS)
                gloo = Gloo(prefixed, *place, patience, keep_waiting)
                closers.insert(0, gloo.close)
                return gloo

            if backend == "gloo":
                return among(list(range(n)))
            host = next(host for host in hosts if rank in host)
            place = arenas[purpose, host[0]], host.index(rank), len(host)
            local = SharedMemory(*place, False, keep_waiting, module) if host[1:] else None
            return Hierarchy(rank, hosts, local, among) if backend == "hierarchy" else local

        try:
            main, stream = connect("a"), None
            if backend in ("gloo", "hierarchy"):
                stream = HostStream(lambda _: connect("b"), heartbeat)
                stream.bucket_bytes = bucket_bytes or stream.bucket_bytes
                closers.insert(0, stream.close)
            return fn(Group(main, heartbeat=heartbeat, stream=stream)), closers
        except BaseException as error:
            failures.append(error)
            return None, closers

    loopback = mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=socket.if_indextoname(1))
    with loopback, ThreadPoolExecutor(n) as pool:
        results, closers = zip(*pool.map(rank_main, range(n)), strict=True)
    for close in (close for theirs in closers for close in theirs):
        close()
    if failures:
        raise failures[0]
    return list(results)
