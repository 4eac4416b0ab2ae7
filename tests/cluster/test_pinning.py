"""Which cores each rank gets, on made-up hosts, and that a real process then stays on them."""

import os
import sys

import pytest

import abreast
from abreast.cluster.pinning import choose_cpus
from harness import run


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


def make_host(root, cores, node_of, cache_of=None):
    """As Linux numbers them: first one thread of every core, then the other. Return all CPUs."""
    system = root / "sys/devices/system"

    def alike(key, value):
        return ",".join(f"{c},{c + cores}" for c in range(cores) if key(c) == value)

    for cpu in range(2 * cores):
        core, folder = cpu % cores, system / f"cpu/cpu{cpu}"
        write(folder / "topology/thread_siblings_list", f"{core},{core + cores}")
        write(system / f"node/node{node_of(core)}/cpulist", alike(node_of, node_of(core)))
        if cache_of:
            write(folder / "cache/index3/shared_cpu_list", alike(cache_of, cache_of(core)))
    write(system / "node/node9/cpulist", "")  # Memory without cores.
    return range(2 * cores)


def shares(root, cpus, ranks, device="cpu", **environ):
    return [choose_cpus(rank, [cpus] * ranks, device, environ, root) for rank in range(ranks)]


@pytest.mark.parametrize("node_of", [lambda core: core // 12, lambda core: core % 2])
@pytest.mark.parametrize("ranks", [2, 3, 4, 10, 24])
def test_ranks_get_equal_runs_of_whole_cores_within_a_node(tmp_path, node_of, ranks):
    cpus = make_host(tmp_path, 24, node_of)
    result = shares(tmp_path, cpus, ranks)

    assert sorted(cpu for share in result for cpu in share) == list(cpus)
    assert all((cpu + 24) % 48 in share for share in result for cpu in share)
    assert max(map(len, result)) - min(map(len, result)) <= 2
    spanning = sum(len({node_of(cpu % 24) for cpu in share}) > 1 for share in result)
    assert spanning == ranks % 2


def test_cores_that_share_a_cache_stay_together(tmp_path):
    cpus = make_host(tmp_path, 16, lambda core: 0, cache_of=lambda core: core % 4)
    assert shares(tmp_path, cpus, 4)[1] == {1, 5, 9, 13, 17, 21, 25, 29}


def test_only_the_cpus_that_the_job_was_given_are_shared_out(tmp_path):
    make_host(tmp_path, 32, lambda core: core // 16)
    assert shares(tmp_path, range(8, 24), 2) == [set(range(8, 16)), set(range(16, 24))]


def test_without_a_topology_each_cpu_is_a_core(tmp_path):
    assert shares(tmp_path, range(16), 2) == [set(range(8)), set(range(8, 16))]


@pytest.mark.parametrize(
    ("cores", "options"),
    [
        (8, {}),
        (16, {"device": "cuda"}),
        (16, {"OMP_NUM_THREADS": "17"}),
        (16, {"OMP_PROC_BIND": "close"}),
    ],
)
def test_where_it_may_not_help_it_must_be_asked_for(tmp_path, cores, options):
    cpus = make_host(tmp_path, cores, lambda core: 0)
    assert shares(tmp_path, cpus, 2, **options) == [None, None]
    assert all(shares(tmp_path, cpus, 2, **options, ABREAST_PIN=" On "))


def test_a_host_that_is_shared_by_quota_is_left_alone(tmp_path):
    cpus = make_host(tmp_path, 16, lambda core: 0)
    write(tmp_path / "proc/self/cgroup", "0::/")
    write(tmp_path / "proc/self/mountinfo", "1 0 0:1 / /cgroup rw - cgroup2 cgroup2 rw")
    write(tmp_path / "cgroup/cpu.max", "800000 100000")
    assert shares(tmp_path, cpus, 2) == [None, None]


def test_some_ranks_are_never_pinned(tmp_path):
    cpus = make_host(tmp_path, 16, lambda core: 0)
    assert shares(tmp_path, cpus, 2, ABREAST_PIN="off") == [None, None]
    assert shares(tmp_path, cpus, 1, ABREAST_PIN="on") == [None]
    assert shares(tmp_path, cpus, 17, ABREAST_PIN="on") == [None] * 17
    by_launcher = [range(16), range(16, 32)]
    assert choose_cpus(0, by_launcher, "cpu", {"ABREAST_PIN": "on"}, tmp_path) is None


def test_a_setting_that_makes_no_sense_is_named(tmp_path):
    with pytest.raises(abreast.ConfigError, match="ABREAST_PIN='numa'"):
        shares(tmp_path, range(4), 2, ABREAST_PIN="numa")


PINNED = """
import os, subprocess, sys, threading
from abreast.cluster.pinning import pin_threads

def start_thread():
    threading.Thread(target=threading.Event().wait, daemon=True).start()

start_thread()
pin_threads({int(sys.argv[1])})
start_thread()
child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
for task in [*os.listdir("/proc/self/task"), child.pid]:
    print(*os.sched_getaffinity(int(task)))
child.communicate()
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one CPU cannot be narrowed")
def test_earlier_threads_later_threads_and_workers_are_all_confined():
    cpu = str(max(os.sched_getaffinity(0)))
    assert run([sys.executable, "-c", PINNED, cpu]).stdout.splitlines() == [cpu] * 4
