"""SIGTERM and SIGUSR1 save and stop; a run that failed starts again from its checkpoint."""

import ctypes
import os
import signal
import sys
import time
from functools import partial

import psutil
import pytest
import torch

import abreast
from harness import ABREAST, Job, both_transports, failure, launch, run, script
from tests.checkpoint.runs import (
    ROWS,
    build,
    plain_weights,
    step_on,
    stopped,
    train,
    unbroken,
    visible,
)


def signal_self(number=signal.SIGTERM):
    os.kill(os.getpid(), number)


@both_transports
@pytest.mark.parametrize(("rank", "number"), [(0, signal.SIGUSR1), (1, signal.SIGTERM)])
def test_a_signal_to_any_one_rank_saves_and_stops_all(tmp_path, capfd, transport, rank, number):
    def at_step(world, loader, saver):
        if (loader.step, world.rank) == (4, rank):
            signal_self(number)

    assert "saved a checkpoint first" in stopped(train, tmp_path, at_step, n=3, transport=transport)
    assert visible(tmp_path) == ["save-000001-step-5"]  # The news rides in the next step's report.
    assert capfd.readouterr().err.count(f"stopping for {number.name}: step 5 is saved in") == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_loader_workers_survive_a_signal_to_every_process(tmp_path, number):
    def at_step(world, loader, saver):
        if loader.step == 1:
            # As Slurm does: from outside, since a worker obeys its own parent.
            pids = [os.getpid(), *(worker.pid for worker in psutil.Process().children())]
            assert len(pids) == 2
            os.system(f"kill -{number.name[3:]} {' '.join(map(str, pids))}")
            time.sleep(0.2)

    stopped(partial(train, workers=1), tmp_path, at_step, n=2)
    assert visible(tmp_path) == ["save-000001-step-2"]
    assert launch(train, tmp_path, n=1) == [unbroken()]


def test_a_step_that_is_saved_already_is_not_saved_again(tmp_path):
    def at_step(world, loader, saver):
        signal_self() if loader.step == 1 else saver.save()

    stopped(train, tmp_path, at_step, n=2)
    assert visible(tmp_path) == ["save-000001-step-2"]


def test_the_save_waits_for_the_training_loader_and_holds_the_whole_state(tmp_path):
    def run():
        world, log = abreast.init(), {"evaluated": 0}
        loader = world.loader(range(8), 2)
        world.checkpointer(tmp_path / "a", {"train": loader, "log": log})
        world.checkpointer(tmp_path / "a", {"log": log})
        world.checkpointer(tmp_path / "b", {"log": log})
        for _ in loader:
            signal_self()
            for _ in world.loader(range(6), 2):
                log["evaluated"] += 1

    stopped(run, n=2)
    assert visible(tmp_path / "a") == ["save-000001-step-1"]
    for folder in ("a/save-000001-step-1", "b/save-000001"):
        assert torch.load(tmp_path / folder / "log.pt") == {"evaluated": 3}


def test_with_no_batch_in_time_the_run_ends_unsaved_even_if_it_is_stuck_in_c(tmp_path, capfd):
    def run():
        abreast.init().checkpointer(tmp_path, {})
        # `system` takes up its wait again after a signal, so no Python handler gets to run.
        ctypes.CDLL(None).system(f"kill -TERM {os.getpid()}; exec sleep 100".encode())

    assert "SIGTERM" in str(failure(run, n=1, env={"ABREAST_GRACE": "0.3"}))
    assert "no batch came within 0.3 s (ABREAST_GRACE)" in capfd.readouterr().err
    assert visible(tmp_path) == []


def test_a_save_that_has_begun_may_outlast_the_grace(tmp_path):
    class Slow(dict):
        def state_dict(self):
            time.sleep(1.5)
            return {}

        def load_state_dict(self, state):
            pass

    def run():
        world = abreast.init()
        loader = world.loader(range(8), 2)
        world.checkpointer(tmp_path, {"train": loader, "slow": Slow()})
        for _ in loader:
            signal_self()

    stopped(run, n=1, env={"ABREAST_GRACE": "1"})
    assert visible(tmp_path) == ["save-000001-step-1"]


def test_after_a_rank_has_failed_the_run_ends_unsaved_without_waiting_out_the_grace(tmp_path):
    def at_step(world, loader, saver):
        if world.rank == 1:
            raise KeyError("broken")
        time.sleep(1000)

    error = failure(train, tmp_path, at_step, n=2, env={"ABREAST_GRACE": "1000"})
    assert isinstance(error, KeyError)
    assert visible(tmp_path) == []


def test_without_a_checkpointer_sigterm_ends_the_run_at_once():
    def run():
        for _ in abreast.init().loader(range(8), 2):
            signal_self()
            time.sleep(1000)

    assert "SIGTERM" in str(failure(run, n=1))


def test_a_handler_of_the_users_still_runs(tmp_path):
    def run():
        signal.signal(signal.SIGUSR1, lambda *_: (tmp_path / "heard").touch())
        train(tmp_path, lambda *_: signal_self(signal.SIGUSR1))

    stopped(run, n=1)
    assert visible(tmp_path) == ["heard", "save-000001-step-2"]


ENDLESS = """
import os, sys, time
import abreast

world = abreast.init()
loader, log = world.loader(range(10**9), 2), {"sum": 0}
saver = world.checkpointer(sys.argv[1], {"train": loader, "log": log}, every=3, keep=1)
is_resumed = saver.restore()
world.print("from step", loader.step)
for batch in loader:
    log["sum"] += sum(batch.indices)
    if loader.step == 4 and not is_resumed and "crash" in sys.argv:
        saver.wait()
        os.kill(os.getpid(), 9)
    if loader.step == 7:
        world.print("under way")
    time.sleep(0.01)
"""


def assert_one_true_checkpoint(folder):
    (name,) = visible(folder)
    step = torch.load(folder / name / "train.pt")["step"]
    assert step > 7
    assert torch.load(folder / name / "log.pt") == {"sum": sum(range(2 * step))}
    return step


def test_a_failed_run_restarts_from_its_checkpoint_and_a_preempted_one_does_not(tmp_path):
    program = script(tmp_path, ENDLESS)
    with Job([*ABREAST, "run", "-n", 2, "--restarts", 5, program, tmp_path / "a", "crash"]) as job:
        job.wait_for("under way")
        job.process.terminate()
        assert job.end() == 75
    assert [line for line in job.lines if "from step" in line] == ["from step 0", "from step 3"]
    step = assert_one_true_checkpoint(tmp_path / "a")
    assert f"stopping for SIGTERM: step {step} is saved" in "\n".join(job.lines)


SIGNALLED_ON_ITS_WAY_OUT = """
import atexit, os, signal, sys
import abreast

class Signals:
    def __del__(self, kill=os.kill, pid=os.getpid(), write=os.write):
        kill(pid, 15)
        write(1, b"alive ")

last = Signals()
atexit.register(Signals)
world = abreast.init()
loader = world.loader(range(8), 2)
try:
    with world.checkpointer(sys.argv[1], {"train": loader}):
        for batch in loader:
            os.kill(os.getpid(), signal.SIGTERM)
finally:
    Signals()
"""


def test_once_it_has_saved_no_further_signal_changes_the_exit_code(tmp_path):
    """Slurm's KillOnBadExit sends one to all ranks as soon as the first has exited with 75."""
    done = run([sys.executable, script(tmp_path, SIGNALLED_ON_ITS_WAY_OUT), tmp_path / "a"])
    assert (done.returncode, done.stdout) == (75, "alive " * 3)


def test_a_script_that_goes_on_after_a_stop_can_be_stopped_again(tmp_path):
    def twice():
        world = abreast.init()
        loader = world.loader(range(20), 2)
        for _ in range(2):
            with pytest.raises(SystemExit, match="75"):  # noqa: SIM117
                with world.checkpointer(tmp_path, {"train": loader}, keep=None):
                    for _ in loader:
                        signal_self()

    launch(twice, n=1)
    assert len(visible(tmp_path)) == 2


def test_sigterm_to_torchrun_saves(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    with Job([*torchrun, *loopback, script(tmp_path, ENDLESS), tmp_path / "a"]) as job:
        job.wait_for("under way")
        job.process.terminate()
        assert job.end() != 0
    step = assert_one_true_checkpoint(tmp_path / "a")
    assert f"stopping for SIGTERM: step {step} is saved" in "\n".join(job.lines)


@pytest.mark.parametrize("stops", [[9], [6, 8], [7, 15]], ids=str)
def test_a_script_that_saves_between_passes_goes_on_from_its_own_save(tmp_path, stops):
    def run(stop):
        (world, state), progress = build(), {"passes": 0}
        del state["train"]
        saver = world.checkpointer(tmp_path, {**state, "progress": progress})
        saver.restore()
        while progress["passes"] < 3:
            for step, batch in enumerate(world.loader(ROWS, 2), 6 * progress["passes"] + 1):
                step_on(state, batch)
                if step == stop:
                    signal_self()
            progress["passes"] += 1
            saver.save()
        return state["model"].weight.detach()

    for stop in stops:
        stopped(run, stop, n=2)
    (weights,) = launch(run, None, n=1)
    torch.testing.assert_close(weights, plain_weights(18), rtol=0, atol=1e-11)
    newer = torch.load(tmp_path / "interrupted/model.pt", weights_only=True)["weight"]
    torch.testing.assert_close(newer, plain_weights(stops[-1] + 1), rtol=0, atol=1e-11)
