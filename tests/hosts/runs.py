"""Start train.py in the ways that docs/guides/clusters.md shows, and read what it says."""

import re
import shutil

import pytest

from harness import ROOT, Job


def need(*programs):
    for program in programs:
        if not (shutil.which(program) or shutil.which(program, path="/usr/sbin")):
            pytest.skip(f"`{program}` is not installed: `make test-cluster` does that as root")


def documented(word):
    """Return the block of shell code in docs/guides/clusters.md that has `word` in it."""
    page = (ROOT / "docs/guides/clusters.md").read_text()
    blocks = re.findall(r"(?ms)^```(?:sh|bash)\n(.*?)^```", page)
    (block,) = [block for block in blocks if word in block]
    return block


def start(host, command, **variables):
    """Run a line of shell on `host`. It ends with the host at the latest."""
    return Job(host.command("bash", "-c", command), env=variables)


def output(host, command, **variables):
    with start(host, command, **variables) as job:
        assert job.end() == 0, "\n".join(job.lines)
    return "\n".join(job.lines)


def beginnings(text):
    """Return the step and the ranks' hosts at each start of the script."""
    found = re.findall(r"began at step (\d+) on (.*)", text)
    return [(int(step), hosts.split()) for step, hosts in found]


def final_hash(text):
    found = re.findall(r"ended on (\w{64})", text)
    assert len(found) == 1, text
    return found[0]
