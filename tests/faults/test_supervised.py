"""Each kind of fault, on both transports, under our own supervisor."""

import signal
import sys

import psutil
import pytest

import abreast
from harness import ABREAST, Job, both_transports, launch
from tests.faults import faulty
from tests.faults.expected import FATAL, HARMLESS, assert_told

SIGNALS = {"is killed": "SIGKILL", "crashes": "SIGSEGV"}


@both_transports
@pytest.mark.parametrize("fault", FATAL)
def test_a_fault_ends_the_run_and_names_the_rank(fault, transport, capfd):
    with pytest.raises(abreast.RankFailed) as raised:
        launch(faulty.train, fault, n=3, transport=transport)
    error = raised.value
    assert_told(fault, capfd.readouterr().err + str(error))
    if isinstance(error.__cause__, (abreast.OutOfStep, abreast.Stalled)):
        assert error.rank is None
    else:
        assert error.rank == 1
    if fault in SIGNALS:
        assert str(error).startswith(f"rank 1 was killed by {SIGNALS[fault]}.")


@both_transports
@pytest.mark.parametrize("fault", HARMLESS)
def test_the_run_goes_on(fault, transport, capfd):
    launch(faulty.train, fault, 5, n=3, transport=transport)
    out, err = capfd.readouterr()
    assert out.count("finished") == 1  # The gloo of torch 2.9 prints there too.
    assert_told(fault, err)


def test_a_rank_that_holds_the_gil_is_busy_and_its_stack_is_shown():
    with pytest.raises(abreast.RankFailed) as raised:
        launch(faulty.train, "holds the GIL", n=3)
    assert "rank 1      busy in a long call that holds the GIL" in str(raised.value)
    assert "ctypes.PyDLL(None)" in str(raised.value)


def test_nothing_outlives_a_supervisor_that_is_killed():
    with Job([*ABREAST, "run", "-n", 2, faulty.__file__, "loses its launcher"]) as job:
        job.wait_for("ready", 2)
        family = psutil.Process(job.process.pid).children(recursive=True)
        assert sum(sys.executable in process.cmdline() for process in family) == 4
        family[-1].suspend()  # Not even what is frozen.
        job.process.send_signal(signal.SIGKILL)
    # The fixture looks for processes, and for the files of loader workers.
