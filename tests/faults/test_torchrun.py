"""The same faults under the real torchrun. ABREAST_TEST_MATRIX=1 runs every combination."""

import sys
from pathlib import Path

import psutil
import pytest

from harness import IS_THOROUGH, Job, run
from tests.faults import faulty
from tests.faults.expected import FATAL, HARMLESS, assert_told

# torchrun listens on every interface, so it gets a network that has loopback alone.
LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
with socket.socket() as any_socket:
    fcntl.ioctl(any_socket, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""
ISOLATED = ["unshare", "--map-root-user", "--net", sys.executable, "-c", LOOPBACK_UP]

COMBINATIONS = [("is killed", "torch"), ("exits with 0", "shm"), ("makes another call", "torch")]
TRANSPORTS = ["shm"]
if IS_THOROUGH:
    TRANSPORTS = ["shm", "torch"]
    COMBINATIONS = [(fault, transport) for fault in FATAL | HARMLESS for transport in TRANSPORTS]


@pytest.fixture
def torchrun(tmp_path):
    if run([*ISOLATED, "-V"]).returncode:
        pytest.skip("network namespaces are not permitted here")
    options = ["--master-addr", "127.0.0.1", "--nproc-per-node", 3, "--log-dir", tmp_path]
    # The ranks' errors go to files, apart from torchrun's own long account.
    return [*ISOLATED, "-m", "torch.distributed.run", *options, "--redirects", 2]


def errors_of_ranks(folder):
    lines = [line for log in Path(folder).rglob("stderr.log") for line in log.open()]
    # torch warns that such a network has no name for its address.
    return "".join(line for line in lines if "[c10d]" not in line)


@pytest.mark.parametrize(("fault", "transport"), COMBINATIONS)
def test_a_fault_is_told_as_under_our_supervisor(fault, transport, torchrun, tmp_path):
    settings = {"ABREAST_TRANSPORT": transport, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "3"}
    done = run([*torchrun, faulty.__file__, fault], env=settings)
    assert_told(fault, errors_of_ranks(tmp_path))
    assert (done.returncode, done.stdout.count("finished")) == (
        (1, 0) if fault in FATAL else (0, 1)
    )


@pytest.mark.timeout(400)
def test_ranks_meet_again_after_a_restart(torchrun, tmp_path):
    done = run([*torchrun, "--max-restarts", 1, faulty.__file__, "raises once"], timeout=380)
    assert_told("raises", errors_of_ranks(tmp_path))
    assert (done.returncode, done.stdout.count("finished")) == (0, 1)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_nothing_outlives_a_torchrun_that_is_killed(transport, torchrun):
    command = [*torchrun, faulty.__file__, "loses its launcher"]
    with Job(command, env={"ABREAST_TRANSPORT": transport}) as job:
        job.wait_for("ready")
        assert len(psutil.Process(job.process.pid).children(recursive=True)) >= 4
        job.process.kill()
    # The fixture looks for the ranks and their loader workers.
