"""`abreast doctor` tries what it finds, and has a fix for each problem."""

import argparse
import os
import re
import socket
import sys
from contextlib import ExitStack

import pytest

from abreast.cli import doctor
from abreast.comm.backends import compiled
from abreast.insight.doctor.facts import Host, Rank, Trial
from abreast.insight.doctor.report import after_trial
from abreast.launch.supervisor import Supervisor
from harness import ABREAST, Job, fork_server, run, script
from tests.hosts.namespaces import Network, why_not


def flat(text):
    return " ".join(text.split())


@pytest.fixture
def visit(monkeypatch, capfd):
    def examined(n=None, **variables):
        for name, value in {"ABREAST_DEVICE": "cpu", **variables}.items():
            monkeypatch.setenv(name, value)
        code = doctor.execute(argparse.Namespace(n=n, timeout=100), fork_server().start)
        return code, flat(capfd.readouterr().out)

    return examined


@pytest.mark.parametrize("transport", ["shm", "torch"])
def test_alone_it_starts_ranks_and_times_a_real_exchange(visit, transport):
    code, text = visit(ABREAST_TRANSPORT=transport)
    assert code == 0, text
    assert "ok launcher none, so 2 processes are tried" in text
    assert f"{len(os.sched_getaffinity(0))} of {os.cpu_count()} CPUs" in text
    assert re.search(rf"right on 2 ranks over {transport}: [\d,]+ µs .* [\d.]+ [MG]B/s", text)
    path = "compiled" if compiled.load() else "Python"
    assert (f"takes the {path} path" in text) == (transport == "shm")


@pytest.mark.parametrize(
    ("variables", "code", "told"),
    [
        ({"n": 3, "OMP_NUM_THREADS": "9999"}, 0, "warning cores OMP_NUM_THREADS asks for more"),
        ({"SLURM_NTASKS": "4"}, 0, "warning launcher SLURM_NTASKS=4, but srun did not start"),
        ({"RANK": "1"}, 1, "FAILED launcher RANK=1 is set but WORLD_SIZE is not"),
        ({"ABREAST_TRANSPORT": "pigeon"}, 1, "FAILED exchange .*'pigeon' is not one of"),
        ({"ABREAST_DEVICE": "cuda:99"}, 1, "FAILED exchange .*needs cuda:99"),
    ],
)
def test_a_wrong_environment_is_named_and_the_host_is_still_looked_at(visit, variables, code, told):
    found, text = visit(**variables)
    assert found == code
    assert re.search(told, text), text
    assert "free in /dev/shm" in text


def test_a_broken_torch_is_reported(tmp_path):
    script(tmp_path, "raise ImportError('libcudart is missing')", "torch.py")
    done = run([*ABREAST, "doctor"], cwd=tmp_path)
    assert (done.returncode, done.stderr) == (1, "")
    assert "FAILED exchange ImportError: libcudart is missing" in flat(done.stdout)


def test_a_wrong_sum_fails_the_whole_job_in_one_report(tmp_path, capfd, monkeypatch):
    source = """
        import sys
        from abreast.cli import main
        from abreast.comm import reductions

        def faulty(scope, value, op, out, reduce=reductions.reduce):
            reduce(scope, value, op, out)
            out[1000:1001] += scope.rank == 1

        reductions.reduce = faulty
        sys.exit(main(["doctor"]))
    """
    monkeypatch.setenv("ABREAST_DEVICE", "cpu")
    outcome = Supervisor(["script", script(tmp_path, source)], 3, start=fork_server().start).run()
    text = flat(capfd.readouterr().out)
    assert outcome.code == 1
    assert text.count(f"launcher abreast run: 3 ranks on 1 host ({socket.gethostname()})") == 1
    assert "FAILED exchange rank 1 got a wrong sum" in text


def test_a_rank_that_never_comes_is_named(tmp_path, capfd):
    source = """
        import os, sys, time
        from abreast.cli import main
        from abreast.comm.rendezvous import store
        store._LEAST_PATIENCE = 1
        time.sleep(1000 * int(os.environ["RANK"]))
        sys.exit(main(["doctor", "--timeout", "1"]))
    """
    outcome = Supervisor(["script", script(tmp_path, source)], 2, start=fork_server().start).run()
    assert outcome.code == 1
    assert re.search(
        "FAILED exchange Stalled: rank 1 did not .* Fix: ", flat(capfd.readouterr().out)
    )


def test_under_torchrun_it_tests_the_job():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = run([*torchrun, *meeting, "-m", "abreast", "doctor"])
    assert done.returncode == 0, done.stderr
    assert flat(done.stdout).count("launcher torchrun: 2 ranks on 1 host") == 1


def test_across_hosts_it_finds_the_one_that_is_short_and_the_slow_network():
    if reason := why_not():
        pytest.skip(reason)
    with Network(2, rate="400mbit") as network, ExitStack() as stack:
        first, second = network.hosts
        assert not run(second.command("mount", "-o", "remount,size=64m", "/dev/shm")).returncode
        common = {"WORLD_SIZE": "2", "MASTER_ADDR": first.address, "GLOO_SOCKET_IFNAME": "eth0"}
        jobs = [
            stack.enter_context(Job(host.command(*ABREAST, "doctor"), env=common | {"RANK": rank}))
            for rank, host in zip("01", network.hosts, strict=True)
        ]
        assert [job.end() for job in jobs] == [0, 0], jobs[0].lines
    text = flat(" ".join(jobs[0].lines))
    assert "2 ranks on 2 hosts (host0, host1)" in text
    assert "only 67 MB free in /dev/shm (on host1) Fix: " in text
    assert int(re.search(r"warning exchange right on 2 ranks .* (\d+) MB/s", text)[1]) <= 50


HOST = Host("a", "torch 2", cpus=16, allowed=16, quota=None, threads=1, shared_memory=2**33, gpus=1)
RANK = Rank(HOST, 8, "cuda", "H100", "GPU-0", False, 5e13, is_right=True, warnings=[])
OTHER = HOST._replace(name="b")


@pytest.mark.parametrize(
    ("changes", "code", "told"),
    [
        ({"host": OTHER._replace(software="torch 1")}, 1, "torch 2 (on a); torch 1 (on b)"),
        ({"host": OTHER._replace(allowed=1)}, 0, "most of the host is idle (on b)"),
        ({"device": "cpu"}, 1, "torch cannot use it (on b)"),
        ({"device": "cpu", "is_chosen": True}, 1, "different kinds of device"),
        ({"host": HOST}, 0, "ranks share a device"),
        ({"cores": 0.5}, 0, "the ranks outnumber the cores (on b)"),
        ({"operations": 1e13}, 0, "rank 1 computed at under half the usual speed (on b)"),
        ({"warnings": ["shared memory cannot be used (why)."]}, 0, "cannot be used (why)"),
    ],
)
def test_each_problem_has_one_fix(changes, code, told):
    def report(**changes):
        ranks = [RANK, RANK._replace(host=OTHER)._replace(**changes)]
        return after_trial([], Trial(ranks, "torch", 1e-4, 1e10), is_as_asked=True)

    assert report().text.endswith("All is well.")
    text, found = report(**changes)
    assert (found, text.count("Fix: ")) == (code, 1)
    assert told in flat(text)
