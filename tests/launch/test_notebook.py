"""`abreast.launch` in a real Jupyter kernel."""

import os
import re
import signal
import sys
import time
from contextlib import suppress

import nbformat
import psutil
import pytest
import torch
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpec
from nbclient import NotebookClient
from nbclient.exceptions import DeadKernelError


class Notebook(NotebookClient):
    """Runs one cell at a time. `on_output` hears of each message while the cell runs."""

    on_output = None

    def run(self, source):
        cell = nbformat.v4.new_code_cell(source)
        self.nb.cells.append(cell)
        return self.execute_cell(cell, len(self.nb.cells) - 1).outputs

    def process_message(self, message, cell, index):
        if self.on_output:
            self.on_output(message["content"])
        return super().process_message(message, cell, index)


@pytest.fixture
def notebook(tmp_path):
    manager = AsyncKernelManager(
        transport="ipc", ip=str(tmp_path / "k"), connection_file=str(tmp_path / "k.json")
    )
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    manager._kernel_spec = KernelSpec(argv=command, language="python")
    client = Notebook(nbformat.v4.new_notebook(), manager, allow_errors=True, timeout=150)
    own = {name: str(tmp_path) for name in ("IPYTHONDIR", "TMPDIR")}
    with client.setup_kernel(cleanup_kc=True, env={**os.environ, "ABREAST_DEVICE": "cpu", **own}):
        assert client.run("import abreast, os, time") == []
        yield client


def text(outputs):
    return "".join(output.get("text", "") for output in outputs)


MODEL = """
import torch

class Net(torch.nn.Linear):
    def loss(self, rows):
        return (self(rows[:, :3]) - rows[:, 3:]).square().mean()

def problem():
    torch.manual_seed(0)
    model = Net(3, 1).double()
    return model, torch.optim.SGD(model.parameters(), lr=0.1), torch.randn(10, 4).double()
"""
TRAIN = """
def train():
    world = abreast.init()
    model, optimizer, rows = problem()
    world.replicate(model)
    for batch in world.loader(rows, 4):
        for piece in batch:
            model.loss(piece).backward()
        optimizer.step()
        optimizer.zero_grad()
    print("done on", world.rank)
    return model

models = abreast.launch(train, n=2)
"""


def test_functions_and_classes_from_cells_train_and_their_output_shows(notebook):
    plain = {}
    exec(MODEL, plain)
    with torch.random.fork_rng():
        model, optimizer, rows = plain["problem"]()
    for batch in rows.split(4):
        model.loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    heard = []
    notebook.run(MODEL)
    notebook.on_output = heard.append
    outputs = notebook.run(TRAIN)

    assert sorted(re.findall("done on .*", text(outputs))) == ["done on 0", "done on 1"]
    first, *_, last = (message["data"]["text/plain"] for message in heard if "data" in message)
    assert re.fullmatch(r"epoch 0:  33%\|.+\| 1/3, .+ samples/s, .+ left", first)
    assert last == ""
    assert [output.output_type for output in outputs].count("display_data") == 1
    weights = text(notebook.run("print([m.weight.tolist() for m in models if type(m) is Net])"))
    torch.testing.assert_close(eval(weights), [model.weight.tolist()] * 2, rtol=0, atol=1e-12)

    outputs = notebook.run("for _ in range(3): abreast.init().map(abs, [1, 2])")
    assert [output.output_type for output in outputs] == ["display_data"]

    (error,) = notebook.run("world = abreast.init()\nabreast.launch(lambda: world.rank, n=2)")
    assert "they use this process's World" in error.evalue


WAIT = """
def wait():
    import subprocess
    child = subprocess.Popen(["sleep", "1000"])
    try:
        print("waiting", os.getpid(), child.pid)
        time.sleep(1000)
    finally:
        print("cleaned up")

abreast.launch(wait, n=2)
"""


def once_waiting(notebook, number):
    """Send the kernel a signal once both ranks wait. Return the list that gets their processes."""
    processes = []

    def on_output(content):
        found = re.findall(r"waiting (\d+) (\d+)", content.get("text", ""))
        if found and len(processes) < 4:  # A write that the signal cuts short is made again.
            processes.extend(psutil.Process(int(pid)) for pids in found for pid in pids)
            if len(processes) == 4:
                os.killpg(notebook.km.provisioner.pid, number)  # As Jupyter's buttons do.

    notebook.on_output = on_output
    return processes


def assert_gone(processes):
    assert len(processes) == 4
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.02)


def test_the_kernel_outlives_errors_and_interruptions_and_no_rank_outlives_it(notebook):
    notebook.run("def fail():\n    return 1 / (1 - int(os.environ['RANK']))")
    (error,) = notebook.run("abreast.launch(fail, n=2)")
    assert error.ename == "RankFailed"
    assert error.evalue.startswith("rank 1 raised at Cell In[2]:2.")
    assert "return 1 / (1 - int(os.environ['RANK']))" in error.evalue

    processes = once_waiting(notebook, signal.SIGINT)
    outputs = notebook.run(WAIT)
    assert outputs[-1].ename == "KeyboardInterrupt"
    assert text(outputs).count("cleaned up") == 2
    assert_gone(processes)

    # nbclient cannot answer a prompt.
    outputs = notebook.run("print(abreast.launch(lambda: (breakpoint(), 7)[1], n=1))")
    assert "stopped in the debugger" in text(outputs) and "[7]" in text(outputs)

    processes = once_waiting(notebook, signal.SIGKILL)
    with pytest.raises(DeadKernelError):
        notebook.run(WAIT)
    assert_gone(processes)
