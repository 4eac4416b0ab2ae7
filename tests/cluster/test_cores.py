import os

import psutil
import pytest

from abreast.cluster import cores

V2 = "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"
V1 = (
    "31 25 0:27 {0} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 25 0:28 {0} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
)


def quota(root, cgroup, mountinfo, limits):
    files = {"proc/self/cgroup": cgroup, "proc/self/mountinfo": mountinfo}
    files |= {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return cores.cpu_quota(root)


def v1_limit(group, microseconds):
    return {
        f"cpu,cpuacct/{group}/cpu.cfs_quota_us": f"{microseconds}\n",
        f"cpu,cpuacct/{group}/cpu.cfs_period_us": "100000\n",
    }


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({}, None),
        ({"job/step/cpu.max": "max 100000\n"}, None),
        ({"job/step/cpu.max": "nonsense"}, None),
        ({"job/step/cpu.max": "250000 100000\n"}, 2.5),
        ({"job/step/cpu.max": "800000 100000\n", "job/cpu.max": "150000 50000\n"}, 3),
        ({"cpu.max": "400000 100000\n", "job/other/cpu.max": "100000 100000\n"}, 4),
    ],
)
def test_the_tightest_quota_on_the_way_to_the_root_counts(tmp_path, limits, expected):
    assert quota(tmp_path, "0::/job/step\n", V2, limits) == expected


def test_version_1_is_read_beside_an_empty_version_2(tmp_path):
    cgroup = "3:cpuset:/other\n2:cpu,cpuacct:/job/step\n0::/\n"
    limits = v1_limit("job/step", -1) | v1_limit("job", 600000) | v1_limit("other", 100000)
    assert quota(tmp_path, cgroup, V1.format("/") + V2, limits) == 6


def test_a_container_that_is_shown_a_subtree_finds_its_groups(tmp_path):
    limits = v1_limit(".", 400000) | v1_limit("inner", 200000)
    mountinfo = V1.format(r"/docker/a\040b")
    assert quota(tmp_path, "2:cpu,cpuacct:/docker/a b/inner\n", mountinfo, limits) == 2
    assert quota(tmp_path, "2:cpu,cpuacct:/\n", mountinfo, limits) == 4


def test_a_system_without_cgroups_has_no_quota(tmp_path):
    assert cores.cpu_quota(tmp_path) is None


def test_affinity_16_and_a_quota_of_8_give_four_ranks_two_threads_each(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    monkeypatch.setattr(cores, "cpu_quota", lambda: 8.0)
    assert cores.threads_per_rank(cores.available_cores(), 4) == 2


def test_a_system_without_affinity_may_use_every_core(monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.delattr(psutil.Process, "cpu_affinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 3)
    assert cores.affinity() == {0, 1, 2}


def test_this_machine_has_between_one_core_and_all_of_them():
    assert 1 <= cores.available_cores() <= os.cpu_count()


@pytest.mark.parametrize(
    ("count", "ranks", "workers", "threads"),
    [(2, 8, 0, 1), (7, 2, 0, 3), (16, 2, 2, 6), (8, 2, 10, 1)],
)
def test_threads_leave_room_for_other_ranks_and_for_workers(count, ranks, workers, threads):
    assert cores.threads_per_rank(count, ranks, workers) == threads


@pytest.mark.parametrize(("text", "threads"), [("1", 1), (" 4 , 2", 4), ("-2", None), (" ", None)])
def test_the_users_thread_count_is_the_first_of_the_list(text, threads):
    assert cores.user_threads({"OMP_NUM_THREADS": text}) == threads
    assert cores.user_threads({}) is None
