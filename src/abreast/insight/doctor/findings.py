"""Judge the facts, and give a fix for each problem."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from abreast.errors import group_ranks, name_ranks
from abreast.insight.doctor.facts import SHARED_MEMORY, Host, Rank, Trial

_ENOUGH_SHARED_MEMORY = 2**30
_SLOW_NETWORK = 150e6  # Bytes a second: a little more than a gigabit carries.
_MOST_KINDS = 4


class Finding(NamedTuple):
    topic: str
    text: str
    level: Literal["ok", "warning", "FAILED"] = "ok"
    fix: str = ""


def of_hosts(hosts: Sequence[Host]) -> Iterator[Finding]:
    """`hosts` has an entry for each rank."""
    software = _kinds(hosts, (host.software for host in hosts))
    if len({host.software for host in hosts}) == 1:
        yield Finding("software", software)
    else:
        fix = "Install the same versions on every host, or use one environment or image for all."
        yield Finding("software", software, "FAILED", fix)

    yield Finding("cores", _kinds(hosts, map(_describe_cores, hosts)))
    crowds = Counter(host.name for host in hosts)
    is_bound = (h.allowed <= 2 and h.cpus >= 4 * h.allowed * crowds[h.name] for h in hosts)
    if bound := _where(hosts, is_bound):
        yield Finding(
            "cores",
            f"each rank is bound to a CPU or two, and most of the host is idle{bound}",
            "warning",
            "Loader workers and threads need more. Use `mpirun --bind-to none` or "
            "`srun --cpus-per-task=8`, or widen the container's cpuset.",
        )

    rooms = [host.shared_memory for host in hosts]
    if small := _where(hosts, (r is not None and r < _ENOUGH_SHARED_MEMORY for r in rooms)):
        yield Finding(
            "shared memory",
            f"only {_size(min(r for r in rooms if r is not None))} free in {SHARED_MEMORY}{small}",
            "warning",
            "Loader workers pass their batches through it. Use `docker run --shm-size=8g`, or in "
            f"Kubernetes mount an emptyDir with `medium: Memory` at {SHARED_MEMORY}.",
        )
    elif known := [room for room in rooms if room is not None]:
        yield Finding("shared memory", f"{_size(min(known))} free in {SHARED_MEMORY}")
    else:
        yield Finding("shared memory", f"there is no {SHARED_MEMORY}")


def of_trial(trial: Trial, is_as_asked: bool) -> Iterator[Finding]:
    """Unless the number of ranks `is_as_asked` by the user, it is no fault that they crowd."""
    hosts = [rank.host for rank in trial.ranks]
    yield from _devices(trial.ranks, hosts)
    if is_as_asked:
        yield from _crowding(trial.ranks, hosts)
    for text in dict.fromkeys(text for rank in trial.ranks for text in rank.warnings):
        if text.startswith("shared memory"):
            fix = (
                f"Ranks of one host need Linux, room in {SHARED_MEMORY}, one user, and sight of "
                "each other's processes: start them in one container."
            )
            yield Finding("shared memory", text, "warning", fix)
        else:
            yield Finding("launcher", text, "warning")
    yield _exchange(trial, hosts)


def _devices(ranks: Sequence[Rank], hosts: Sequence[Host]) -> Iterator[Finding]:
    usual = statistics.median_high(rank.operations for rank in ranks)
    unit = "a thread" if ranks[0].device == "cpu" else "each"
    models = _kinds(hosts, (rank.model for rank in ranks))
    yield Finding("devices", f"{models}, {usual / 1e9:,.0f} GFLOPS {unit} in float32")
    if unused := _where(
        hosts, (r.host.gpus and r.device == "cpu" and not r.is_chosen for r in ranks)
    ):
        yield Finding(
            "devices",
            f"the driver shows a GPU, but torch cannot use it{unused}",
            "FAILED",
            "Install a CUDA build of torch, for a CUDA no newer than `nvidia-smi` shows. To train "
            "on the CPU, set ABREAST_DEVICE=cpu.",
        )
    elif len({rank.device for rank in ranks}) > 1:
        fix = "Give every rank a device of one kind, or set ABREAST_DEVICE=cpu on all."
        yield Finding("devices", "the ranks have different kinds of device", "FAILED", fix)
    elif slow := [number for number, rank in enumerate(ranks) if rank.operations < usual / 2]:
        where = _where(hosts, (number in slow for number in range(len(ranks))))
        yield Finding(
            "devices",
            f"{name_ranks(slow)} computed at under half the usual speed{where}",
            "warning",
            "Every step waits for the slowest rank. Look for other jobs there, or leave it out.",
        )


def _crowding(ranks: Sequence[Rank], hosts: Sequence[Host]) -> Iterator[Finding]:
    users = Counter((r.host.name, r.hardware) for r in ranks if r.device != "cpu")
    if shared := _where(hosts, (users[r.host.name, r.hardware] > 1 for r in ranks)):
        yield Finding(
            "devices",
            f"ranks share a device, so gradients travel through the host{shared}",
            "warning",
            "Start one process for each GPU, and let CUDA_VISIBLE_DEVICES show them all.",
        )
    if crowded := _where(hosts, (rank.cores < 1 for rank in ranks)):
        yield Finding(
            "cores",
            f"the ranks outnumber the cores{crowded}",
            "warning",
            "Start fewer processes, or ask for more cores (`--cpus-per-task`, `docker --cpus`).",
        )
    if greedy := _where(hosts, ((r.host.threads or 0) > max(1, r.cores) for r in ranks)):
        yield Finding(
            "cores",
            f"OMP_NUM_THREADS asks for more threads than a rank has cores{greedy}",
            "warning",
            "Unset it, and each rank takes its share.",
        )


def _exchange(trial: Trial, hosts: Sequence[Host]) -> Finding:
    if wrong := [number for number, rank in enumerate(trial.ranks) if not rank.is_right]:
        return Finding(
            "exchange",
            f"{name_ranks(wrong)} got a wrong sum over {trial.transport}",
            "FAILED",
            "Do not train here. Try ABREAST_TRANSPORT=torch, and NCCL_P2P_DISABLE=1 on GPUs. If "
            "the sums stay wrong, test the memory.",
        )
    text = (
        f"right on {len(hosts)} ranks over {trial.transport}: {trial.latency * 1e6:,.0f} µs for "
        f"one number, {_size(trial.bandwidth)}/s for many"
    )
    if "shm" in trial.transport and trial.is_compiled:
        text += "\nShared memory takes the compiled path."
    elif "shm" in trial.transport:
        text += (
            "\nShared memory takes the Python path, which is slower. For the compiled one, install "
            "abreast where there is a C compiler, and leave ABREAST_COMPILED unset."
        )
    if trial.bandwidth < _SLOW_NETWORK and len({host.name for host in hosts}) > 1:
        fix = (
            "That is slow for gradients. If the hosts have a faster network, name its interface "
            "in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME. If not, take larger batches."
        )
        return Finding("exchange", text, "warning", fix)
    return Finding("exchange", text)


def _describe_cores(host: Host) -> str:
    quota = "no quota" if host.quota is None else f"a quota of {host.quota:g}"
    threads = "" if host.threads is None else f", OMP_NUM_THREADS={host.threads}"
    return f"{host.allowed} of {host.cpus} CPUs, {quota}{threads}"


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def list_hosts(hosts: Iterable[Host]) -> str:
    names = list(dict.fromkeys(host.name for host in hosts))
    more = f" and {len(names) - _MOST_KINDS} more" if names[_MOST_KINDS:] else ""
    return ", ".join(names[:_MOST_KINDS]) + more


def _where(hosts: Sequence[Host], is_affected: Iterable[object]) -> str:
    """Return the words that place a problem, or none if no rank has it."""
    affected = [host for host, flag in zip(hosts, is_affected, strict=True) if flag]
    return f" (on {list_hosts(affected)})" if affected else ""


def _kinds(hosts: Sequence[Host], descriptions: Iterable[str]) -> str:
    """Say once what all ranks have in common, and otherwise who has what."""
    groups = group_ranks(dict(enumerate(descriptions)))
    if len(groups) == 1:
        return next(iter(groups))
    parts = [f"{text} (on {list_hosts(hosts[r] for r in ranks)})" for text, ranks in groups.items()]
    return "; ".join(parts[:_MOST_KINDS] + ["and more"] * (len(parts) > _MOST_KINDS))
