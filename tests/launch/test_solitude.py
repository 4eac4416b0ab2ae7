"""`abreast run` on a script whose ranks never meet."""

import pytest

from abreast.launch.supervisor import Supervisor
from harness import fork_server, script


def supervise(folder, source):
    task = ["script", script(folder, source)]
    return Supervisor(task, 2, start=fork_server().start).run()


@pytest.mark.parametrize("ending", ["", "raise SystemExit(0)"])
def test_separate_jobs_are_called_that(tmp_path, ending):
    outcome = supervise(tmp_path, f"import torch\n{ending}")
    assert outcome.code == 0
    assert "these were 2 separate jobs" in outcome.report
    assert "abreast.init()" in outcome.report


def test_a_long_run_hears_of_it_once_and_before_its_end(tmp_path, capfd):
    source = """
        import time
        from abreast.launch import link, solitude

        told, tell = [], link.tell
        link.tell = lambda *message: (tell(*message), told.append(message))
        solitude.SECONDS_TO_JOIN = 0.5
        while not told:
            time.sleep(0.05)
    """
    supervise(tmp_path, source)
    assert capfd.readouterr().err.count("as yet these are 2 separate jobs") == 1


@pytest.mark.parametrize(
    "source",
    [
        "import abreast; abreast.init(device='cpu')",
        "import torch.distributed as d; d.init_process_group('gloo'); d.destroy_process_group()",
    ],
)
def test_ranks_that_have_met_hear_nothing(tmp_path, source):
    outcome = supervise(tmp_path, source)
    assert (outcome.code, outcome.report) == (0, "")
