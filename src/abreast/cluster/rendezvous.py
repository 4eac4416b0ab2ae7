"""Work out the address and port at which ranks meet, alike on every rank."""

from __future__ import annotations

import subprocess
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from abreast.cluster import slurm
from abreast.cluster.launchers import FLUX, JSRUN, PALS, PMI, SLURM, Launcher
from abreast.cluster.variables import Variables
from abreast.errors import ConfigError

ReadFile = Callable[[str], str]
RunCommand = Callable[[Sequence[str]], str]

DEFAULT_PORT = 29500
# Below the ports that Linux hands to outgoing connections, and below the default.
_JOB_PORTS = range(20000, 29000)


def file_text(path: str) -> str:
    """Return what a text file holds."""
    return Path(path).read_text(encoding="utf-8", errors="replace")


def command_output(command: Sequence[str]) -> str:
    """Return what a command prints, or raise an `OSError` that says why it failed."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60
        )
    except subprocess.TimeoutExpired as error:
        raise OSError(str(error)) from error
    if done.returncode:
        raise OSError(f"exit status {done.returncode}: {done.stderr.strip()}")
    return done.stdout


def find_address(
    launcher: Launcher,
    variables: Variables,
    *,
    one_host: bool,
    read_file: ReadFile,
    run_command: RunCommand,
) -> str:
    """Return the host of rank 0, or raise a `ConfigError` that shows how to give it."""
    address = variables.text("MASTER_ADDR")
    if address is not None:
        return address
    if one_host:
        return "127.0.0.1"

    # Open MPI's and Slurm's variables for the launching host are no use: it need not run rank 0.
    source, hosts = "", []
    try:
        if launcher is SLURM:
            name = variables.first("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
            if name is not None:
                source = name
                hosts = [next(slurm.hosts(variables.text(name) or ""))]
        elif launcher is FLUX:
            command = ["flux", "hostlist", "-n", "0", "local"]
            source = f"`{' '.join(command)}`"
            hosts = run_command(command).split()
        elif launcher is JSRUN and (path := variables.text("LSB_DJOB_RANKFILE")):
            source = f"LSB_DJOB_RANKFILE={path}"
            hosts = read_file(path).split()
            hosts = hosts[1:] or hosts  # The first line is the launch node, which runs no rank.
        elif launcher in (PALS, PMI) and (path := variables.text("PBS_NODEFILE")):
            source = f"PBS_NODEFILE={path}"
            hosts = read_file(path).split()
    except (OSError, ConfigError) as error:
        reason = f"{source} could not be read: {str(error).rstrip('.')}"
    else:
        if hosts:
            return hosts[0]
        reason = f"{source} names no host" if source else "the ranks may be on several hosts"
    raise variables.error(
        f"MASTER_ADDR is not set, and {reason}. Give every rank the name of rank 0's host "
        f"(127.0.0.1 if there is only one): `{launcher.pass_address}`."
    )


def find_port(launcher: Launcher, variables: Variables) -> int:
    """Return `MASTER_PORT`, or else a port that other jobs on the host are unlikely to pick."""
    port = variables.number("MASTER_PORT")
    if port is not None:
        if not 1 <= port.value <= 65535:
            raise variables.error(f"{port} is not a port. Choose one from 1 to 65535.")
        return port.value
    if launcher is SLURM and (job := variables.number(*launcher.job_id)):
        step = variables.number("SLURM_STEP_ID", "SLURM_STEPID")
        # Consecutive jobs lie 97 apart, which leaves room for their steps.
        return _JOB_PORTS[(97 * job.value + (step.value if step else 0)) % len(_JOB_PORTS)]
    job_id = variables.text(*launcher.job_id)
    if job_id is None:
        return DEFAULT_PORT
    return _JOB_PORTS[zlib.crc32(job_id.encode(errors="replace")) % len(_JOB_PORTS)]
