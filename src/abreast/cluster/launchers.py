"""The launchers that abreast knows, and the variables in which each describes a process."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from abreast.cluster.variables import Variables

# Slurm numbers its own steps from here up: the batch script, an interactive shell and others.
_FIRST_RESERVED_STEP = 0xFFFFFFF0


def in_slurm_step(variables: Variables) -> bool:
    """Whether `srun` started this process, rather than `sbatch` or `salloc` alone."""
    step = variables.number("SLURM_STEP_ID", "SLURM_STEPID")
    if step is not None:
        return step.value < _FIRST_RESERVED_STEP
    return variables.first("SLURM_STEP_NUM_TASKS") is not None


@dataclass(frozen=True)
class Launcher:
    """One launcher's variables. Of several names for a number, the first that is set counts."""

    name: str
    rank: tuple[str, ...]
    size: tuple[str, ...] = ()
    local_rank: tuple[str, ...] = ()
    local_size: tuple[str, ...] = ()
    job_id: tuple[str, ...] = ()
    #: A variable that tells this launcher from others that use the same names.
    signature: str | None = None
    #: Whether its variables describe this process at all.
    applies: Callable[[Variables], bool] = lambda variables: True
    #: How a user hands MASTER_ADDR to every rank.
    pass_address: str = "export MASTER_ADDR=host"

    def started(self, variables: Variables) -> bool:
        """Whether this launcher has given the process a rank."""
        return (
            variables.first(*self.rank) is not None
            and (self.signature is None or variables.first(self.signature) is not None)
            and self.applies(variables)
        )


def _prefixed(name: str, prefix: str) -> Launcher:
    suffixes = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    rank, size, local_rank, local_size = ((prefix + suffix,) for suffix in suffixes)
    return Launcher(name, rank, size, local_rank, local_size)


PLAIN = Launcher("plain", ("RANK",), ("WORLD_SIZE",), ("LOCAL_RANK",), ("LOCAL_WORLD_SIZE",))
TORCHRUN = replace(PLAIN, name="torchrun", signature="TORCHELASTIC_RUN_ID")
OPEN_MPI = replace(
    _prefixed("Open MPI", "OMPI_COMM_WORLD_"),
    job_id=("PMIX_NAMESPACE",),
    pass_address="mpirun -x MASTER_ADDR=host",
)
MVAPICH = replace(
    _prefixed("MVAPICH", "MV2_COMM_WORLD_"), pass_address="mpiexec -genv MASTER_ADDR host"
)
JSRUN = replace(_prefixed("jsrun", "JSM_NAMESPACE_"), job_id=("LSB_JOBID",))
HYDRA = Launcher(
    "Hydra",
    rank=("PMI_RANK",),
    size=("PMI_SIZE",),
    local_rank=("MPI_LOCALRANKID",),
    local_size=("MPI_LOCALNRANKS",),
    signature="MPI_LOCALNRANKS",
    pass_address="mpiexec -genv MASTER_ADDR host",
)
HYDRA_WITH_PMI_PORT = replace(HYDRA, rank=("PMI_ID",), size=(), signature=None)
FLUX = Launcher(
    "Flux",
    rank=("FLUX_TASK_RANK",),
    size=("FLUX_JOB_SIZE",),
    local_rank=("FLUX_TASK_LOCAL_ID",),
    job_id=("FLUX_JOB_ID",),
)
SLURM = Launcher(
    "Slurm",
    rank=("SLURM_PROCID",),
    size=("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
    local_rank=("SLURM_LOCALID",),
    job_id=("SLURM_JOB_ID", "SLURM_JOBID"),
    applies=in_slurm_step,
)
PALS = Launcher(
    "PALS",
    rank=("PALS_RANKID",),
    size=("PMI_SIZE",),
    local_rank=("PALS_LOCAL_RANKID", "PMI_LOCAL_RANK"),
    local_size=("PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE"),
    job_id=("PALS_APID",),
)
PMI = replace(PALS, name="PMI", rank=("PMI_RANK",))
PMIX = Launcher("PMIx", rank=("PMIX_RANK",), job_id=("PMIX_NAMESPACE",))

# A launcher inherits the variables of the one that started it, so the inner ones come first:
# under Hydra in a batch script, every rank sees a real Slurm step with SLURM_PROCID=0.
LAUNCHERS = (
    TORCHRUN,
    PLAIN,
    OPEN_MPI,
    MVAPICH,
    JSRUN,
    HYDRA,
    HYDRA_WITH_PMI_PORT,
    FLUX,
    SLURM,
    PALS,
    PMI,
    PMIX,
)
