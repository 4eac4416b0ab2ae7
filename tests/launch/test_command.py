"""`abreast run` as a user meets it. These scripts need no torch, and start at once."""

import json
import os
import shlex
import signal
import sys
import time
from importlib.metadata import version

import psutil
import pytest

from abreast.cli import main
from abreast.cluster.cores import available_cores
from abreast.launch.gpus import count_gpus
from harness import ABREAST, Job, run, script

RUN = [*ABREAST, "run"]


def test_the_supervisor_never_imports_torch(tmp_path):
    supervisor = """
        import sys
        from abreast.cli import main
        assert main(["run", "-n", "auto", "-m", "torch.no_such_module"]) == 1
        print(sorted({"torch", "numpy"} & set(sys.modules)))
    """
    # A package of that name which is quick to import, and would show in `sys.modules`.
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").touch()
    done = run([sys.executable, script(tmp_path, supervisor)], cwd=tmp_path)
    assert done.stdout == "[]\n"
    assert "No module named torch.no_such_module" in done.stderr


def test_the_ranks_of_one_run_order_a_set_alike(tmp_path):
    command = [*RUN, "-n", "3", script(tmp_path, "print(*set('abcdefghijklmnopqrstuvwxyz'))")]
    first, second, fixed = (
        run(command, env={"PYTHONHASHSEED": seed}).stdout.splitlines() for seed in ("", "", "7")
    )
    assert first == first[:1] * 3 and first != second
    plain = run([sys.executable, command[-1]], env={"PYTHONHASHSEED": "7"})
    assert fixed == plain.stdout.splitlines() * 3


def test_a_plain_run_loads_nothing_that_is_slow_to_import(tmp_path):
    supervisor = f"""
        import sys
        from abreast.cli import main
        assert main(["run", "-n", "1", {script(tmp_path, "", "empty.py")!r}]) == 0
        print(sorted({{"abreast.insight", "importlib.metadata", "psutil"}} & set(sys.modules)))
    """
    assert run([sys.executable, script(tmp_path, supervisor)]).stdout == "[]\n"


def test_the_version_is_shown(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"abreast {version('abreast')}\n"


def test_lines_stay_whole_and_logs_keep_everything(tmp_path):
    source = """
        import os
        mark = os.environ["RANK"].encode()
        for _ in range(20):
            for _ in range(100):
                os.write(1, mark * 1000)
            os.write(1, b"\\n")
        os.write(2, b"no newline from " + mark)
    """
    done = run([*RUN, "-n", 3, "--log-dir", tmp_path / "a" / "b", script(tmp_path, source)])
    assert sorted(done.stdout.splitlines()) == [m * 100_000 for m in "012" for _ in range(20)]
    assert sorted(done.stderr.splitlines()) == [f"no newline from {m}" for m in "012"]
    log = (tmp_path / "a" / "b" / "rank1.log").read_text()
    assert sorted(log.splitlines()) == ["1" * 100_000] * 20 + ["no newline from 1"]


@pytest.mark.parametrize(
    ("ending", "code", "report"),
    [
        ("sys.exit(7)", 7, "abreast: rank 1 exited with code 7."),
        ("os._exit(9)", 9, "abreast: rank 1 exited with code 9."),
        ("sys.exit('no data')", 1, "no data"),
        ("1 / 0", 1, "abreast: rank 1 raised at train.py:3."),
        ("os.kill(os.getpid(), 9)", 137, "abreast: rank 1 was killed by SIGKILL."),
        ("atexit.register(time.sleep, 100); sys.exit(4)", 4, "rank 1 exited with code 4."),
    ],
)
def test_one_failure_ends_all_and_its_code_is_passed_on(tmp_path, ending, code, report):
    source = f"""
        import atexit, os, subprocess, sys, time
        if os.environ["RANK"] == "1":
            {ending}
        subprocess.run(["sleep", "1000"])
    """
    done = run([*RUN, "-n", 2, script(tmp_path, source)])
    assert done.returncode == code
    assert report in done.stderr
    assert "rank 0" not in done.stderr


def test_the_log_has_the_whole_traceback_that_the_report_shortens(tmp_path):
    source = """
        def down(depth):
            if depth:
                return (lambda: down(depth - 1))()
            raise ValueError("\\n".join(f"line {i}" for i in range(100)))
        down(30)
    """
    done = run([*RUN, "-n", 1, "--log-dir", tmp_path, script(tmp_path, source)])
    assert len(done.stderr.splitlines()) < 40
    assert "line 50" not in done.stderr
    assert "line 50" in (tmp_path / "rank0.log").read_text()
    assert (tmp_path / "report.log").read_text() == done.stderr


@pytest.mark.parametrize("as_module", [False, True])
def test_code_runs_as_under_python_with_awkward_paths_and_arguments(tmp_path, as_module):
    folder = tmp_path / "mes données"
    folder.mkdir()
    source = """\ufeffimport json, pickle, sys, beside
class Own: pass
pickle.dumps(Own())
print(json.dumps([__name__, __file__, sys.argv, sys.path[0], "é"]))
"""
    (folder / "entraîne.py").write_bytes(source.replace("\n", "\r\n").encode())
    (folder / "beside.py").touch()
    target = ["-m", "entraîne"] if as_module else ["mes données/entraîne.py"]
    words = [*target, "-n", "5", "--help", "a b", "", "--", "-m", "x"]
    place = folder if as_module else tmp_path
    ours = run([*RUN, "-n", " 1 ", *words], cwd=place)
    assert ours.stderr == ""
    assert json.loads(ours.stdout) == json.loads(run([sys.executable, *words], cwd=place).stdout)


def test_a_syntax_error_is_shown_once(tmp_path):
    done = run([*RUN, "-n", 2, script(tmp_path, "x = 1\nx = (")])
    assert done.returncode == 1
    assert done.stderr.count("SyntaxError") == 1
    assert 'train.py", line 2' in done.stderr


def test_auto_is_one_rank_per_core_without_gpus(tmp_path):
    path = script(tmp_path, "import os; print(os.environ['RANK'])")
    done = run([*RUN, "-n", "AUTO", path], env={"CUDA_VISIBLE_DEVICES": ""})
    assert sorted(map(int, done.stdout.split())) == list(range(available_cores()))


@pytest.mark.parametrize(
    ("visible", "count"), [(None, 3), ("2, 0", 2), ("", 0), ("0,7,1", 1), ("-1", 0), ("GPU-a", 1)]
)
def test_gpus_are_counted_as_cuda_would(tmp_path, visible, count):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\nfor i in 0 1 2; do echo GPU $i: a card; done\n")
    tool.chmod(0o755)
    chosen = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    assert count_gpus({"PATH": str(tmp_path), **chosen}) == count


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("", "required: command"),
        ("run train.py", "required: -n"),
        ("run -n 0 train.py", "'0' is not a whole number, 1 or more"),
        ("run -n -2 train.py", "'-2' is not a whole number"),
        ("run -n two train.py", "'two' is not a whole number"),
        ("run -n 2", "name a script"),
        ("run -n 2 missing.py", "'missing.py' does not exist"),
        ("run -n 2 .", "is a folder"),
        ("run -n 2 python train.py", "leave out `python`"),
        ("run -n 2 -m no_such_module", "no module named 'no_such_module'"),
        ("run -n 2 -m train.py", "leave out `-m`"),
        ("run -n 2 --restarts x train.py", "'x' is not a whole number, 0 or more"),
        ("run -n 2 --log-dir train.py train.py", "cannot write logs in 'train.py'"),
        ("run -n 2 --nproc 2 train.py", "--nproc"),
        ("run -n 2 --trace train.py", "name a script"),
        ("run -n 2 --trace train.py train.py", "name a JSON file"),
        ("run -n 2 --trace run.html train.py", "name a JSON file"),
        ("run -n 2 --trace . train.py", "it is a folder"),
        ("run -n 2 --trace train.py/t.json train.py", "cannot write a trace to 'train.py/t.json'"),
        ("check", "`abreast check -n 2 train.py`"),
        ("check -n 1,3 missing.py", "'missing.py' does not exist"),
        ("check -n 1,,3 train.py", "'1,,3' is not a list of whole numbers"),
        ("check -n 0,2 train.py", "'0,2' is not a list of whole numbers"),
        ("check -n 1 3 train.py", "'3' does not exist; write the counts as `-n 1,3`"),
        ("check --steps 0 train.py", "'0' is not a whole number, 1 or more"),
        ("check --timeout nan train.py", "'nan' is not a number of seconds"),
        ("doctor -n 1", "'1' is not a whole number, 2 or more"),
        ("doctor train.py", "unrecognized arguments: train.py"),
    ],
)
def test_bad_usage_gets_one_line(tmp_path, monkeypatch, capsys, typed, cause):
    script(tmp_path, "")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    with pytest.raises(SystemExit) as raised:
        sys.exit(main(typed.split()))
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert raised.value.code == 2


def test_more_ranks_than_the_system_allows_gets_one_line(tmp_path):
    command = shlex.join([*RUN, "-n", "100", script(tmp_path, "import time; time.sleep(100)")])
    done = run(["sh", "-c", f"ulimit -n 24; exec {command}"])
    (line,) = done.stderr.splitlines()
    assert line.startswith("abreast run: cannot start 100 processes")


def test_a_reader_that_leaves_does_not_end_the_run(tmp_path):
    path = script(tmp_path, "for i in range(50_000): print(i)")
    done = run(["bash", "-o", "pipefail", "-c", f"{shlex.join([*RUN, '-n', '1', path])} | head -1"])
    assert (done.returncode, done.stdout, done.stderr) == (0, "0\n", "")


@pytest.mark.parametrize("closed", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_it_runs_with_standard_streams_closed(tmp_path, closed):
    source = """
        import os, sys
        print("out"), print("err", file=sys.stderr)
        open(os.environ["RANK"], "w").close()
    """
    command = shlex.join([*RUN, "-n", "2", script(tmp_path, source)])
    done = run(["sh", "-c", f"exec {command} {closed}"], cwd=tmp_path)
    left = {">&-": "err\nerr\n", "2>&-": "out\nout\n"}.get(closed, "")
    assert (done.returncode, done.stdout + done.stderr) == (0, left)
    assert sorted(path.name for path in tmp_path.glob("?")) == ["0", "1"]


@pytest.mark.parametrize(
    ("outer", "code", "said"),
    [
        ({"PET_NNODES": "8"}, 2, "Make the pod's command `torchrun train.py`"),
        ({"PMI_RANK": "1", "PMI_SIZE": "3"}, 0, "these are 3 separate jobs"),
    ],
)
def test_a_job_of_several_hosts_does_not_fall_apart_in_silence(tmp_path, outer, code, said):
    done = run([*RUN, "-n", 1, script(tmp_path, "")], env=outer)
    assert done.returncode == code
    assert said in done.stderr


def test_ctrl_c_lets_ranks_clean_up_and_prints_no_traceback(tmp_path):
    source = """
        import time
        try:
            print("ready")
            time.sleep(1000)
        finally:
            print("cleaned up")
    """
    with Job([*RUN, "-n", 2, "--restarts", 1, script(tmp_path, source)]) as job:
        job.wait_for("ready", 2)
        job.process.send_signal(signal.SIGINT)
        assert job.end() == 130
    assert job.lines[2:] == ["cleaned up", "cleaned up", "abreast: stopped by SIGINT."]


@pytest.mark.parametrize("presses", [1, 2])
def test_a_rank_that_defies_ctrl_c_is_killed_and_by_a_second_at_once(tmp_path, presses):
    source = """
        import signal, time

        def defy(*_):
            print("no")
            time.sleep(3)
            print("still here")

        signal.signal(signal.SIGINT, defy)
        print("ready")
        time.sleep(1000)
    """
    with Job([*RUN, "-n", 1, script(tmp_path, source)]) as job:
        for awaited in ["ready", "no"][:presses]:
            job.wait_for(awaited)
            job.process.send_signal(signal.SIGINT)
        assert job.end() == 130
    assert ("still here" in job.lines) == (presses == 1)


def test_ctrl_z_suspends_the_ranks_too(tmp_path):
    def await_status(status):
        while any(process.status() != status for process in processes):
            time.sleep(0.02)

    path = script(tmp_path, "import os, time; print('pid', os.getpid()); time.sleep(1000)")
    with Job([*RUN, "-n", 1, path]) as job:
        job.wait_for("pid")
        processes = [psutil.Process(job.process.pid), psutil.Process(int(job.lines[0].split()[1]))]
        os.kill(job.process.pid, signal.SIGTSTP)
        await_status(psutil.STATUS_STOPPED)
        os.kill(job.process.pid, signal.SIGCONT)
        await_status(psutil.STATUS_SLEEPING)
        job.process.send_signal(signal.SIGHUP)
        assert job.end() == 128 + signal.SIGHUP


def test_under_nohup_a_run_outlives_its_terminal(tmp_path):
    source = f"""
        import os, time
        print("ready")
        while not os.path.exists({str(tmp_path / "go")!r}):
            time.sleep(0.02)
        time.sleep(0.3)
    """
    with Job(["nohup", *RUN, "-n", 1, script(tmp_path, source)]) as job:
        job.wait_for("ready")
        job.process.send_signal(signal.SIGHUP)
        (tmp_path / "go").touch()
        assert job.end() == 0
