import sys
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from abreast.cluster.detect import detect, stated_numbers
from abreast.cluster.launchers import LAUNCHERS
from abreast.cluster.placement import Placement
from abreast.cluster.rendezvous import command_output
from abreast.errors import ConfigError

PLAIN = "RANK=1 WORLD_SIZE=4 MASTER_ADDR=head"
OPEN_MPI = (
    "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 "
    "OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_RANK=3 PMIX_NAMESPACE=2014314497"
)
MVAPICH = (
    "MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=4 MV2_COMM_WORLD_LOCAL_RANK=1 "
    "MV2_COMM_WORLD_LOCAL_SIZE=2"
)
JSRUN = (
    "JSM_NAMESPACE_RANK=3 JSM_NAMESPACE_SIZE=4 JSM_NAMESPACE_LOCAL_RANK=1 "
    "JSM_NAMESPACE_LOCAL_SIZE=2 LSB_JOBID=77 LSB_DJOB_RANKFILE=ranks"
)
HYDRA = "PMI_RANK=1 PMI_SIZE=3 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=3"
FLUX = (
    "FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=1 FLUX_JOB_ID=ƒ2aB PMI_RANK=3 PMI_SIZE=4"
)
SRUN = (
    "SLURM_JOB_ID=2 SLURM_STEP_ID=1 SLURM_NTASKS=7 SLURM_STEP_NUM_TASKS=7 SLURM_PROCID=6 "
    "SLURM_LOCALID=0 SLURM_NODEID=3 SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_STEP_NODELIST=n[08-11]"
)
ONE_TASK_STEP = (
    "SLURM_JOB_ID=2 SLURM_STEP_ID=0 SLURM_NTASKS=1 SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 "
    "SLURM_LOCALID=0 SLURM_NODEID=0 SLURM_STEP_TASKS_PER_NODE=1 SLURM_STEP_NODELIST=n1"
)
SBATCH = "SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_LOCALID=0"
PALS = (
    "PALS_RANKID=3 PMI_SIZE=4 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2 PALS_APID=ab-12 "
    "PBS_NODEFILE=nodes"
)
ALONE = Placement("none", 0, 1, 0, 1, None, None)


def environ(text):
    return dict(word.split("=", 1) for word in text.split())


def read_file(path):
    files = {"ranks": "batch1\nc1\nc1\nc2\nc2\n", "nodes": "p1\np2\n", "empty": "\n"}
    if path not in files:
        raise FileNotFoundError(path)
    return files[path]


def run_command(command):
    assert list(command) == ["flux", "hostlist", "-n", "0", "local"]
    return "f1\n"


def place(text):
    return detect(environ(text), read_file=read_file, run_command=run_command)


def port_of(job_id):
    return 20000 + zlib.crc32(job_id.encode()) % 9000


PLACEMENTS = [
    ("", ALONE),
    ("WORLD_SIZE=1", ALONE),
    ("RANK= WORLD_SIZE= LOCAL_RANK=-1 MASTER_PORT=tcp://x", ALONE),
    ("RANK=0 WORLD_SIZE=1 MASTER_ADDR=head", Placement("plain", 0, 1, 0, 1, None, None)),
    (PLAIN, Placement("plain", 1, 4, None, None, "head", 29500)),
    ("PET_NNODES=1 PET_NPROC_PER_NODE=auto", Placement("none", 0, 1, 0, 1, None, None)),
    (f"{PLAIN} PET_NNODES=4", Placement("plain", 1, 4, None, None, "head", 29500)),
    (f"{PLAIN} PET_NPROC_PER_NODE=auto", Placement("plain", 1, 4, None, None, "head", 29500)),
    (f"{PLAIN} LOCAL_RANK=1 MASTER_PORT=65535", Placement("plain", 1, 4, 1, None, "head", 65535)),
    (
        "RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 PET_NPROC_PER_NODE=2",
        Placement("plain", 1, 2, 1, 2, "127.0.0.1", 29500),
    ),
    (
        f"{PLAIN} LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=x "
        f"PET_NPROC_PER_NODE=2 {SRUN}",
        Placement("torchrun", 1, 4, 1, 2, "head", 29500),
    ),
    (
        f"{OPEN_MPI} MASTER_ADDR=head {SBATCH}",
        Placement("Open MPI", 3, 4, 1, 2, "head", port_of("2014314497")),
    ),
    (f"{MVAPICH} MASTER_ADDR=head", Placement("MVAPICH", 3, 4, 1, 2, "head", 29500)),
    (JSRUN, Placement("jsrun", 3, 4, 1, 2, "c1", port_of("77"))),
    (HYDRA, Placement("Hydra", 1, 3, 1, 3, "127.0.0.1", 29500)),
    (f"{HYDRA} {ONE_TASK_STEP}", Placement("Hydra", 1, 3, 1, 3, "127.0.0.1", 29500)),
    (f"{FLUX} {ONE_TASK_STEP}", Placement("Flux", 3, 4, 1, None, "f1", port_of("ƒ2aB"))),
    (SRUN, Placement("Slurm", 6, 7, 0, 1, "n08", 20195)),
    (f"{SRUN} PMI_RANK=6 PMI_SIZE=7 PMIX_RANK=6", Placement("Slurm", 6, 7, 0, 1, "n08", 20195)),
    (f"{SRUN} WORLD_SIZE=7", Placement("Slurm", 6, 7, 0, 1, "n08", 20195)),
    (f"{SRUN} RANK=6", Placement("Slurm", 6, 7, 0, 1, "n08", 20195)),
    (f"{SRUN} MASTER_ADDR=head MASTER_PORT=1", Placement("Slurm", 6, 7, 0, 1, "head", 1)),
    (
        f"{SRUN} SLURM_JOB_ID=123456 SLURM_STEP_ID=0 SLURM_NODEID=0 SLURM_STEP_TASKS_PER_NODE=7",
        Placement("Slurm", 6, 7, 0, 7, "127.0.0.1", 25232),
    ),
    (ONE_TASK_STEP, Placement("Slurm", 0, 1, 0, 1, None, None)),
    (PALS, Placement("PALS", 3, 4, 1, 2, "p1", port_of("ab-12"))),
    (f"{PALS} PMI_SIZE= WORLD_SIZE=4", Placement("PALS", 3, 4, 1, 2, "p1", port_of("ab-12"))),
    (
        "PMI_RANK=1 PMI_SIZE=2 PMI_LOCAL_RANK=1 PMI_LOCAL_SIZE=2",
        Placement("PMI", 1, 2, 1, 2, "127.0.0.1", 29500),
    ),
]


@pytest.mark.parametrize(("text", "expected"), PLACEMENTS)
def test_the_innermost_launcher_gives_the_whole_placement(text, expected):
    assert place(text) == expected


@pytest.mark.parametrize(("text", "expected"), PLACEMENTS)
def test_stray_spaces_change_nothing(text, expected):
    padded = {name: f" {value}\t\n" for name, value in environ(text).items()}
    assert detect(padded, read_file=read_file, run_command=run_command) == expected


@pytest.mark.parametrize(
    "text",
    [SBATCH, "SLURM_NTASKS=4", f"{SBATCH} SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=1"],
    ids=["sbatch", "salloc", "interactive"],
)
def test_an_allocation_without_srun_is_one_process_and_a_warning(text):
    placement = place(text)
    assert (placement.launcher, placement.size) == ("none", 1)
    (warning,) = placement.warnings
    assert "SLURM_NTASKS=4" in warning and "srun" in warning


@pytest.mark.parametrize(
    ("text", "phrases"),
    [
        ("RANK=1", ["RANK=1 is set but WORLD_SIZE is not; set both or neither"]),
        ("RANK=0", ["RANK=0 is set but WORLD_SIZE is not"]),
        ("WORLD_SIZE=2", ["WORLD_SIZE=2 is set but RANK is not"]),
        (f"WORLD_SIZE=4 {SBATCH}", ["WORLD_SIZE=4 is set but RANK is not"]),
        ("RANK=1 WORLD_SIZE=", ["RANK=1 is set", "taken as unset: WORLD_SIZE"]),
        (f"RANK=0 {SRUN}", ["RANK=0", "SLURM_PROCID=6", "Slurm"]),
        (f"WORLD_SIZE=1 {HYDRA} {ONE_TASK_STEP}", ["WORLD_SIZE=1", "PMI_SIZE=3"]),
        ("PALS_RANKID=1", ["PALS_RANKID=1", "RANK and WORLD_SIZE", "Launcher: PALS"]),
        ("PMIX_RANK=0", ["PMIX_RANK=0", "RANK and WORLD_SIZE"]),
        (f"PMI_ID=1 {ONE_TASK_STEP}", ["PMI_ID=1", "RANK and WORLD_SIZE", "Hydra"]),
        ("OMPI_COMM_WORLD_RANK=1", ["OMPI_COMM_WORLD_SIZE is not"]),
        ("OMPI_COMM_WORLD_SIZE=2", ["OMPI_COMM_WORLD_RANK is not", "Open MPI"]),
        (f"{SRUN} SLURM_PROCID=", ["SLURM_STEP_NUM_TASKS=7 is set but SLURM_PROCID is not"]),
        *[
            (f"{PLAIN} RANK={value}", [f"RANK='{value}' is not a non-negative integer", "plain"])
            for value in ["abc", "1.0", "-1", "1_0", "+1", "²"]
        ],
        ("RANK=0 WORLD_SIZE=0", ["RANK=0", "WORLD_SIZE=0"]),
        (f"{PLAIN} RANK=4", ["RANK=4", "WORLD_SIZE=4"]),
        (f"{PLAIN} LOCAL_RANK=2 LOCAL_WORLD_SIZE=2", ["LOCAL_RANK=2", "LOCAL_WORLD_SIZE=2"]),
        (f"{PLAIN} LOCAL_RANK=4", ["LOCAL_RANK=4", "WORLD_SIZE=4"]),
        (f"{PLAIN} LOCAL_WORLD_SIZE=5", ["LOCAL_WORLD_SIZE=5", " WORLD_SIZE=4"]),
        (f"{PLAIN} LOCAL_WORLD_SIZE=0", ["LOCAL_WORLD_SIZE=0"]),
        (f"{PLAIN} MASTER_ADDR=", ["MASTER_ADDR is not set", "taken as unset: MASTER_ADDR"]),
        (f"{PLAIN} MASTER_PORT=0", ["MASTER_PORT=0", "1 to 65535"]),
        (f"{PLAIN} MASTER_PORT=65536", ["MASTER_PORT=65536"]),
        (OPEN_MPI, ["mpirun -x MASTER_ADDR=host", "Open MPI"]),
        (f"{HYDRA} MPI_LOCALNRANKS=2", ["mpiexec -genv MASTER_ADDR host"]),
        (f"{PLAIN} PET_NPROC_PER_NODE=2", ["PET_NPROC_PER_NODE=2", "torchrun", "Kubeflow"]),
        ("PET_NPROC_PER_NODE=2", ["torchrun"]),
        ("PET_NNODES=8 PET_NPROC_PER_NODE=auto", ["PET_NNODES=8", "`torchrun train.py`"]),
        ("PET_NNODES=1:4 PET_NPROC_PER_NODE=1 WORLD_SIZE=1", ["PET_NNODES=1:4", "Kubeflow"]),
        (f"{SRUN} SLURM_STEP_NODELIST=n[1-2", ["SLURM_STEP_NODELIST", "'n[1-2'", "MASTER_ADDR"]),
        (f"{SRUN} SLURM_STEP_TASKS_PER_NODE=2(", ["SLURM_STEP_TASKS_PER_NODE='2('"]),
        (f"{SRUN} SLURM_NODEID=4", ["SLURM_NODEID=4", "2(x3),1"]),
        (f"{SRUN} SLURM_LOCALID=1", ["SLURM_LOCALID=1", "SLURM_STEP_TASKS_PER_NODE[3]=1"]),
        (f"{PALS} PBS_NODEFILE=gone", ["PBS_NODEFILE=gone could not be read", "MASTER_ADDR"]),
        (f"{PALS} PBS_NODEFILE=empty", ["PBS_NODEFILE=empty names no host"]),
    ],
)
def test_a_half_set_environment_raises_and_names_its_variables(text, phrases):
    with pytest.raises(ConfigError) as raised:
        place(text)
    for phrase in phrases:
        assert phrase in str(raised.value)


def test_by_default_the_node_file_is_read_from_disk(tmp_path):
    (tmp_path / "nodes").write_text("\nfirst\nsecond\n")
    assert detect({**environ(PALS), "PBS_NODEFILE": str(tmp_path / "nodes")}).address == "first"


def test_by_default_flux_is_asked_for_the_first_host(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match="`flux hostlist -n 0 local` could not be read"):
        detect(environ(FLUX))
    (tmp_path / "flux").write_text('#!/bin/sh\necho "host$3"\n')
    (tmp_path / "flux").chmod(0o755)
    assert detect(environ(FLUX)).address == "host0"


def test_a_failed_command_reports_what_it_said():
    with pytest.raises(OSError, match="exit status 1: no broker"):
        command_output([sys.executable, "-S", "-c", "raise SystemExit('no broker')"])


NAMES = sorted(
    {name for each in LAUNCHERS for name in each.rank + each.size + each.local_rank}
    | {name for each in LAUNCHERS for name in each.local_size + each.job_id}
    | {"MASTER_ADDR", "MASTER_PORT", *environ(SRUN)}
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from([text for text, _ in PLACEMENTS]),
    st.dictionaries(st.sampled_from(NAMES), st.sampled_from(["", "0", "1", "9", "x["]), max_size=3),
)
def test_any_environment_gives_a_coherent_placement_or_a_config_error(text, changes):
    try:
        found = detect(environ(text) | changes, read_file=read_file, run_command=run_command)
    except ConfigError:
        return
    assert 0 <= found.rank < found.size
    assert 0 <= (found.local_rank or 0) < (found.local_size or found.size) <= found.size
    assert (found.address is None) == (found.port is None) == (found.size == 1)


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("", (0, 0, 1)),
        ("LOCAL_RANK=1 RANK=5 WORLD_SIZE=8", (1, 5, 8)),
        ("WORLD_SIZE=8", (0, 0, 8)),
        ("RANK=5", (0, 5, 1)),
        (OPEN_MPI, (1, 3, 4)),
        ("MPI_LOCALRANKID=1 PMI_RANK=3 PMI_SIZE=4", (1, 3, 4)),
        (SBATCH, (0, 0, 1)),
        (f"{SBATCH} {OPEN_MPI}", (1, 3, 4)),
        (f"{ONE_TASK_STEP} {HYDRA}", (1, 1, 3)),
        (SRUN, (0, 6, 7)),
        (f"{SRUN} WORLD_SIZE=16 LOCAL_RANK=3", (3, 6, 16)),
        ("SLURM_STEP_ID=0 SLURM_NTASKS=4 SLURM_PROCID=3 SLURM_LOCALID=1", (1, 3, 4)),
    ],
)
def test_stated_numbers_are_each_taken_by_themselves(text, numbers):
    assert stated_numbers(environ(text)) == numbers
