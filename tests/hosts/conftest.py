import os
import shutil
import sys
from pathlib import Path

import pytest

from harness import run
from tests.hosts.namespaces import Network, why_not
from tests.hosts.runs import final_hash

SCRIPT = Path(__file__).with_name("train.py")
collect_ignore = [SCRIPT.name]  # Looking for doctests would run it.


@pytest.fixture(scope="session", autouse=True)
def hosts_can_be_made():
    if reason := why_not():
        pytest.skip(reason)


@pytest.fixture(scope="session")
def expected(tmp_path_factory):
    """The hash of the weights after `python train.py`."""
    done = run([sys.executable, SCRIPT], cwd=tmp_path_factory.mktemp("alone"))
    return final_hash(done.stdout + done.stderr)


@pytest.fixture
def network(tmp_path, monkeypatch):
    """Two hosts, which share a current folder that has train.py. Launchers listen there alone."""
    shutil.copy(SCRIPT, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("ABREAST_DEVICE", "cpu")
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # For what a host that loses power leaves.
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    with Network(2) as network:
        yield network
