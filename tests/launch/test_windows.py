"""One process, with what Windows lacks taken away. This is no run on Windows itself."""

import sys

from harness import run, script

WITHOUT_POSIX = """
import os, signal, sys
import psutil, torch, torch._dynamo  # They know which system they are on.

sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pwd", "grp"]))
for module, names in {
    os: "fork register_at_fork getuid killpg pread lockf memfd_create sched_getaffinity "
    "sched_setaffinity O_DIRECTORY O_PATH",
    signal: "SIGUSR1 SIGKILL SIGHUP SIGQUIT SIGSTOP SIGRTMAX pthread_sigmask sigwaitinfo",
}.items():
    for name in names.split():
        delattr(module, name)
sys.platform = "win32"

import abreast

world = abreast.init()
model = world.replicate(torch.nn.Linear(1, 1, bias=False))
torch.nn.init.ones_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
train = world.loader(torch.ones(4, 1), 2)
with world.checkpointer("run", {"model": model, "optimizer": optimizer, "train": train}) as saver:
    for batch in train:
        for x in batch:
            model(x).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    saver.save()
    torch.nn.init.zeros_(model.weight)
    saver.restore()
print(model.weight.item())
"""


def test_one_process_trains_saves_and_restores(tmp_path):
    done = run([sys.executable, script(tmp_path, WITHOUT_POSIX)], cwd=tmp_path)
    assert done.stdout == "0.5\n", done.stderr
    assert "cannot be locked" in done.stderr
