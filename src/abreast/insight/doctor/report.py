"""Put the doctor's findings together, and lay them out."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from typing import NamedTuple

from abreast.insight.doctor.facts import Trial, look_at_host
from abreast.insight.doctor.findings import Finding, list_hosts, of_hosts, of_trial

_TOPICS = ["launcher", "software", "devices", "cores", "shared memory", "exchange"]
_INDENT = 24 * " "
_WIDTH = 100
_UNREACHED = (
    "Every host must reach rank 0's by the name in MASTER_ADDR, and the others on any TCP port. "
    "Look at that name, at firewalls, and at GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME. If "
    "processes are only slow to start, raise --timeout."
)
_UNSTARTED = (
    "If the error does not say what to do, see that `python -c 'import torch'` works, and try "
    "ABREAST_DEVICE=cpu and ABREAST_TRANSPORT=torch to narrow it down."
)


class Report(NamedTuple):
    text: str
    code: int


def after_trial(launcher: Iterable[Finding], trial: Trial, is_as_asked: bool) -> Report:
    hosts = [rank.host for rank in trial.ranks]
    return _lay_out([*launcher, *of_hosts(hosts), *of_trial(trial, is_as_asked)])


def after_failure(launcher: Iterable[Finding], problem: str, is_network: bool) -> Report:
    """The ranks could not meet, so this host alone is looked at."""
    failure = Finding("exchange", problem, "FAILED", _UNREACHED if is_network else _UNSTARTED)
    return _lay_out([*launcher, *of_hosts([look_at_host()]), failure])


def without_trial(problem: str) -> Report:
    """The launcher's variables make no sense. `problem` says how to mend them."""
    return _lay_out([Finding("launcher", problem, "FAILED"), *of_hosts([look_at_host()])])


def describe_job(launcher: str, trial: Trial) -> Finding:
    hosts = [rank.host for rank in trial.ranks]
    count = len({host.name for host in hosts})
    where = f"{count} host{'s' * (count > 1)} ({list_hosts(hosts)})"
    return Finding("launcher", f"{launcher}: {len(hosts)} ranks on {where}")


def _lay_out(findings: list[Finding]) -> Report:
    lines = []
    for topic, text, level, fix in sorted(findings, key=lambda found: _TOPICS.index(found.topic)):
        paragraphs = [*text.splitlines(), *([f"Fix: {fix}"] if fix else [])]
        width = _WIDTH - len(_INDENT)
        first, *rest = (
            line for p in paragraphs for line in textwrap.wrap(p, width, break_on_hyphens=False)
        )
        lines += [f"{level:<9}{topic:<15}{first}", *(_INDENT + line for line in rest)]
    levels = [finding.level for finding in findings]
    ending = "All is well."
    if "FAILED" in levels:
        ending = "Mend what failed before you train."
    elif "warning" in levels:
        ending = "Training will work, but see the warnings."
    return Report("\n".join([*lines, "", ending]), int("FAILED" in levels))
