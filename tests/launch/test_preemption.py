"""The supervisor's half of preemption. Most of these scripts need no torch, and start at once."""

import os
import signal
import time

import psutil
import pytest
import torch

import abreast
from harness import ABREAST, Job, launch, run, script

either_signal = pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])


@either_signal
def test_the_signal_reaches_every_rank_and_75_is_passed_on_without_a_restart(tmp_path, number):
    source = f"""
        import os, signal, sys, time

        def save(*_):
            time.sleep(2)  # Longer than a rank has after a failure.
            print("saved", os.environ["RANK"])
            sys.exit(75)

        signal.signal({int(number)}, save)
        print("ready")
        time.sleep(100)
    """
    with Job([*ABREAST, "run", "-n", 2, "--restarts", 3, script(tmp_path, source)]) as job:
        job.wait_for("ready", 2)
        job.process.send_signal(number)
        assert job.end() == 75
    assert sorted(job.lines) == ["ready", "ready", "saved 0", "saved 1"]


@either_signal
def test_without_a_handler_the_signal_ends_the_run(tmp_path, number):
    path = script(tmp_path, "import time; print('ready'); time.sleep(1000)")
    with Job([*ABREAST, "run", "-n", 2, "--restarts", 3, path]) as job:
        job.wait_for("ready", 2)
        job.process.send_signal(number)
        assert job.end() == 128 + number
    assert job.lines[2:] == [f"abreast: stopped by {number.name}."]


def test_a_run_that_one_rank_stopped_with_75_is_not_restarted(tmp_path):
    path = script(tmp_path, "print('started'); raise SystemExit(75)")
    done = run([*ABREAST, "run", "-n", 1, "--restarts", 3, path])
    assert (done.returncode, done.stdout, done.stderr) == (75, "started\n", "")


@pytest.mark.parametrize(("restarts", "code", "attempts"), [(0, 3, 1), (1, 3, 2), (5, 0, 3)])
def test_a_failed_run_is_started_again_at_most_k_times(tmp_path, restarts, code, attempts):
    source = """
        import os, sys
        if os.environ["RANK"] == "1":
            with open("attempts", "a") as attempts:
                attempts.write("x")
            sys.exit(3 if os.path.getsize("attempts") < 3 else 0)
    """
    command = [*ABREAST, "run", "-n", 2, "--restarts", restarts, script(tmp_path, source)]
    done = run(command, cwd=tmp_path)
    assert (done.returncode, (tmp_path / "attempts").read_text()) == (code, "x" * attempts)
    assert done.stderr.count("starting again") == attempts - 1


@either_signal
def test_loader_workers_survive_the_signal_from_anyone_but_their_rank(number):
    def train():
        world = abreast.init()
        seen = []
        for batch in world.loader(list(range(40)), 2, num_workers=2):
            workers = psutil.Process().children()
            if len(seen) in (0, 5):
                assert len(workers) == 2
                os.system(f"kill -{int(number)} {workers[0].pid} {workers[1].pid}")
                time.sleep(0.2)
            seen += batch
        return torch.cat(seen).tolist()

    assert launch(train, n=1) == [list(range(40))]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_rank_can_end_its_workers(context):
    def train():
        world = abreast.init()
        options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": context}
        loader = world.loader(list(range(4)), 2, **options)
        return [piece.tolist() for batch in loader for piece in batch]

    # Persistent workers are still there at exit, where multiprocessing ends and awaits them.
    assert launch(train, n=1) == [[[0, 1], [2, 3]]]
