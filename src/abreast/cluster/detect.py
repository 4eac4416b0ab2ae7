"""Find this process's place in its job from the environment."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from abreast.cluster import slurm
from abreast.cluster.launchers import LAUNCHERS, PLAIN, SLURM, TORCHRUN, Launcher
from abreast.cluster.placement import Placement
from abreast.cluster.rendezvous import (
    ReadFile,
    RunCommand,
    command_output,
    file_text,
    find_address,
    find_port,
)
from abreast.cluster.variables import Number, Variables, natural
from abreast.errors import ConfigError


def detect(
    environ: Mapping[str, str],
    *,
    read_file: ReadFile = file_text,
    run_command: RunCommand = command_output,
) -> Placement:
    """Return the placement that the innermost launcher describes, or a world of one.

    An environment that is half set or contradicts itself raises a `ConfigError`: it never
    passes for one process. `read_file` and `run_command` serve the launchers that keep their
    hosts in a file or behind a command; they return text or raise `OSError`.

    >>> place = detect({"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "node1"})
    >>> place.launcher, place.rank, place.size, place.local_rank, place.address, place.port
    ('plain', 1, 2, None, 'node1', 29500)
    """
    variables = Variables(environ)
    launcher = _find_launcher(variables)
    if launcher is None or launcher is PLAIN:
        _refuse_unlaunched_pod(variables)
    if launcher is None:
        refuse_separate_pods(environ)
        _refuse_size_without_rank(variables)
        return Placement("none", 0, 1, 0, 1, None, None, _idle_allocation(variables))

    variables.launcher = launcher.name
    rank, size = _rank_and_size(launcher, variables)
    local_rank, local_size = _local_numbers(launcher, variables, size)
    port = find_port(launcher, variables)
    if size.value == 1:
        return Placement(launcher.name, 0, 1, 0, 1, None, None)
    address = find_address(
        launcher,
        variables,
        one_host=local_size == size.value,
        read_file=read_file,
        run_command=run_command,
    )
    return Placement(launcher.name, rank.value, size.value, local_rank, local_size, address, port)


class StatedNumbers(NamedTuple):
    """What the environment states about a process, with 0, 0 and 1 where it is silent."""

    local_rank: int
    rank: int
    size: int


def stated_numbers(environ: Mapping[str, str]) -> StatedNumbers:
    """Take each number by itself from the innermost launcher that states it.

    Unlike `detect`, this needs no address and does not ask that the numbers fit together.
    Slurm's count only inside an `srun` step.

    >>> stated_numbers({"WORLD_SIZE": "8", "PMI_RANK": "5"})
    StatedNumbers(local_rank=0, rank=5, size=8)
    """
    variables = Variables(environ)
    launchers = [launcher for launcher in LAUNCHERS if launcher.applies(variables)]

    def stated(field: str, default: int) -> int:
        found = variables.number(*(name for each in launchers for name in getattr(each, field)))
        return default if found is None else found.value

    return StatedNumbers(stated("local_rank", 0), stated("rank", 0), stated("size", 1))


def _find_launcher(variables: Variables) -> Launcher | None:
    if variables.first("WORLD_SIZE") and variables.first("RANK"):
        return TORCHRUN if TORCHRUN.started(variables) else PLAIN
    others = (launcher for launcher in LAUNCHERS if launcher not in (TORCHRUN, PLAIN))
    launcher = next((each for each in others if each.started(variables)), None)

    # Job scripts often export one of the two, and leave the other to the launcher.
    given = variables.number("RANK", "WORLD_SIZE")
    if given is None:
        return launcher
    is_rank = given.name == "RANK"
    message = f"{given} is set but {'WORLD_SIZE' if is_rank else 'RANK'} is not"
    if launcher is not None:
        variables.launcher = launcher.name
        theirs = variables.number(*(launcher.rank if is_rank else launcher.size))
        if theirs is None or theirs.value == given.value:
            return launcher
        raise variables.error(f"{message}; set both or neither. It disagrees with {theirs}.")
    if not is_rank and given.value == 1:
        return None
    raise variables.error(f"{message}; set both or neither.")


def _rank_and_size(launcher: Launcher, variables: Variables) -> tuple[Number, Number]:
    rank = variables.number(*launcher.rank)
    size = variables.number(*launcher.size, "WORLD_SIZE")
    if rank is None or size is None:
        missing = f"{launcher.size[0]} is not" if launcher.size else "nothing gives the job's size"
        raise variables.error(
            f"{rank} is set but {missing}. Set RANK and WORLD_SIZE for each process, "
            "and MASTER_ADDR to the name of rank 0's host."
        )
    if rank.value >= size.value:
        raise variables.error(
            f"{rank} is not below {size}. The size is the number of processes, "
            "and their ranks count from 0."
        )
    return rank, size


def _local_numbers(
    launcher: Launcher, variables: Variables, size: Number
) -> tuple[int | None, int | None]:
    local_rank = variables.number(*launcher.local_rank)
    if launcher is SLURM:
        local_size = _tasks_on_this_node(variables)
    else:
        local_size = variables.number(*launcher.local_size)

    if local_size is not None and not 1 <= local_size.value <= size.value:
        raise variables.error(
            f"{local_size} is not between 1 and {size}. "
            "It is the number of the job's processes on this host."
        )
    limit = local_size or size
    if local_rank is not None and local_rank.value >= limit.value:
        raise variables.error(
            f"{local_rank} is not below {limit}. Local ranks count from 0 on each host."
        )
    return local_rank.value if local_rank else None, local_size.value if local_size else None


def _tasks_on_this_node(variables: Variables) -> Number | None:
    name = "SLURM_STEP_TASKS_PER_NODE"
    text, node = variables.text(name), variables.number("SLURM_NODEID")
    if text is None or node is None:
        return None
    try:
        counts = slurm.task_counts(text)
    except ConfigError as error:
        raise variables.error(f"{name}={error} Leave it as srun sets it.") from None
    if node.value >= len(counts):
        raise variables.error(
            f"{node} is beyond the nodes of {name}={text!r}. Leave both as srun sets them."
        )
    return Number(f"{name}[{node.value}]", counts[node.value])


def refuse_separate_pods(environ: Mapping[str, str]) -> None:
    """Raise if this host is one of several that wait for torchrun to join them."""
    # Kubeflow Trainer sets only torchrun's own variables, whatever the pod's command is.
    variables = Variables(environ)
    nodes = variables.text("PET_NNODES") or ""
    if (natural(nodes.rpartition(":")[2]) or 0) > 1 and not TORCHRUN.started(variables):
        variables.launcher = "Kubeflow"
        raise variables.error(
            f"PET_NNODES={nodes} says that this job has several pods, but torchrun did not start "
            "this process, so each pod would train by itself. Make the pod's command `torchrun "
            "train.py`. To run in one pod alone, set PET_NNODES=1."
        )


def _refuse_unlaunched_pod(variables: Variables) -> None:
    # The operator multiplies WORLD_SIZE by this number while RANK still numbers pods, so the
    # job would wait for processes that nobody starts. It sets no local size; a launcher does.
    processes = natural(variables.text("PET_NPROC_PER_NODE") or "")
    if processes is not None and processes > 1 and not variables.first("LOCAL_WORLD_SIZE"):
        variables.launcher = "Kubeflow"
        raise variables.error(
            f"PET_NPROC_PER_NODE={processes} asks for {processes} processes in each pod, but "
            "torchrun did not start this one. Make the pod's command `torchrun train.py`, "
            "or set nprocPerNode to 1."
        )


def _refuse_size_without_rank(variables: Variables) -> None:
    for launcher in LAUNCHERS:
        if launcher.signature and not variables.first(launcher.signature):
            continue
        size = variables.number(*launcher.size) if launcher.applies(variables) else None
        if size is not None and size.value != 1:
            variables.launcher = launcher.name
            raise variables.error(
                f"{size} is set but {launcher.rank[0]} is not. Set RANK and WORLD_SIZE for "
                f"each process, or unset {size.name} to run as one."
            )


def _idle_allocation(variables: Variables) -> tuple[str, ...]:
    tasks = natural(variables.text("SLURM_NTASKS") or "")
    if tasks is None or tasks <= 1:
        return ()
    return (
        f"SLURM_NTASKS={tasks}, but srun did not start this process, so it runs alone. "
        f"To use all {tasks} tasks, write `srun python train.py`.",
    )
