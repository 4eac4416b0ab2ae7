"""One script ends on the bits of `python train.py`, whatever starts it."""

import pytest

from tests.hosts.runs import beginnings, documented, final_hash, need, output, start

# Open MPI's options are for root, and for more ranks than cores.
LAUNCHERS = [
    "abreast run -n 2",
    "mpirun.openmpi --allow-run-as-root --oversubscribe -n 2 python",
    "mpiexec.hydra -n 2 python",
]


@pytest.mark.parametrize("launcher", LAUNCHERS, ids=lambda launcher: launcher.split()[0])
def test_on_one_host(launcher, network, expected):
    if launcher.startswith("mpi"):
        need(launcher.split()[0])
    text = output(network.hosts[0], f"{launcher} train.py")
    assert beginnings(text) == [(0, ["host0", "host0"])]
    assert final_hash(text) == expected


def test_under_torchrun_on_hosts_of_two_ranks_and_one(network, expected):
    command, (first, second) = documented("--node-rank"), network.hosts
    with start(second, command, NODE="1", PER_HOST="1") as other:
        text = output(first, command, NODE="0", PER_HOST="2")
        assert other.end() == 0, other.lines
    assert beginnings(text) == [(0, ["host0", "host0", "host1"])]
    assert final_hash(text) == expected
