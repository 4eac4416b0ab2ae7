"""Jobs on a real Slurm of two nodes."""

import time
from pathlib import Path

import pytest

from tests.hosts.runs import beginnings, documented, final_hash, need
from tests.hosts.slurm import Slurm

LOG = Path("job.log")


@pytest.fixture
def slurm(network, tmp_path_factory):
    need("munged", "slurmctld", "slurmd", "srun")
    return Slurm(network.hosts, tmp_path_factory.mktemp("slurm"))


def submit(slurm, *arguments):
    return slurm("sbatch", "--parsable", f"--output={LOG}", *arguments)


def wait_for_the_end(slurm, job, state):
    slurm.wait_for([state], "squeue", "--noheader", "--states=all", f"--job={job}", "--format=%T")
    return LOG.read_text()


def wait_until_under_way(times):
    deadline = time.monotonic() + 120
    while (text := LOG.read_text() if LOG.exists() else "").count("under way") < times:
        assert time.monotonic() < deadline, text
        time.sleep(0.1)


def test_srun_on_nodes_of_two_ranks_and_one(slurm, expected):
    text = slurm("srun", "--nodes=2", "--ntasks=3", "python", "train.py")
    assert beginnings(text) == [(0, ["host0", "host0", "host1"])]
    assert final_hash(text) == expected


def test_the_doctor_examines_a_whole_job_under_srun(slurm):
    text = slurm("srun", "--nodes=2", "--ntasks=3", "abreast", "doctor")
    assert "Slurm: 3 ranks on 2 hosts (host0, host1)" in text
    assert "right on 3 ranks over shm+torch" in text
    # One verdict for the job. Whether it warns of a slow network depends on the machine.
    assert text.count("All is well") + text.count("Training will work") == 1


@pytest.mark.parametrize("program", ["mpirun.openmpi", "mpiexec.hydra"])
def test_mpi_across_the_nodes_of_a_job(program, slurm, expected, monkeypatch):
    need(program)
    monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT", "1")
    monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
    monkeypatch.setenv("PER_HOST", "1")
    name = program.partition(".")[0]
    (line,) = [line for line in documented("mpirun").splitlines() if line.startswith(name)]
    command = line.replace(name, program)
    job = submit(slurm, "--nodes=2", f"--wrap={command}")
    text = wait_for_the_end(slurm, job, "COMPLETED")
    assert beginnings(text) == [(0, ["host0", "host1"])]
    assert final_hash(text) == expected


def test_sbatch_without_srun_runs_one_process_and_says_so(slurm, expected):
    job = submit(slurm, "--ntasks=3", "--wrap=python train.py")
    text = wait_for_the_end(slurm, job, "COMPLETED")
    assert "srun did not start this process" in text
    assert beginnings(text) == [(0, ["host0"])]
    assert final_hash(text) == expected


@pytest.mark.timeout(400)
def test_the_documented_script_loses_no_step_to_scancel_or_a_time_limit(slurm, expected):
    """The cluster has KillOnBadExit=1, so the first exit with 75 brings the rest a SIGTERM."""
    Path("train.sbatch").write_text(documented("#SBATCH"))
    Path("slow").touch()
    job = submit(slurm, "train.sbatch")
    wait_until_under_way(1)
    assert "cpu=32," in slurm("scontrol", "show", "job", job)
    slurm("scancel", job)
    wait_for_the_end(slurm, job, "CANCELLED")
    assert len(list(Path("run").glob("*/manifest.json"))) == 1, LOG.read_text()

    job = submit(slurm, "--ntasks-per-node=1", "--export=ALL,LINGER=1", "train.sbatch")
    wait_until_under_way(2)
    slurm("scancel", "--signal=TERM", job)  # To the steps alone, as before a time limit.
    wait_for_the_end(slurm, job, "PENDING")
    assert "Terminating StepId" in LOG.read_text()
    Path("slow").unlink()
    text = wait_for_the_end(slurm, job, "COMPLETED")

    steps, hosts = zip(*beginnings(text), strict=True)
    assert hosts == (["host0", "host0", "host1", "host1"], *[["host0", "host1"]] * 2)
    assert steps[0] == 0 and steps[1] >= 3 and steps[2] >= steps[1] + 3
    assert final_hash(text) == expected
