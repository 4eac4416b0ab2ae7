"""Errors cite the user's line, wherever torch and other libraries are installed."""

import sys
from pathlib import Path

import torch

from harness import run, script

TRAIN = """
import abreast, torch, trainer

world = abreast.init()
model = world.replicate(torch.nn.Linear(1, 1))
model.register_forward_pre_hook(trainer.wait_for_all)
for batch in world.loader(torch.ones(2, 1), 2):
    for x in batch:
        try:
            model(x)
        except abreast.ConfigError as error:
            print(torch.__file__, error)
"""


def test_after_pip_install_with_a_target_that_also_holds_the_script(tmp_path):
    for entry in Path(torch.__file__).parent.parent.glob("torch*"):
        (tmp_path / entry.name).symlink_to(entry)
    source = "import abreast\ndef wait_for_all(*_): abreast.init().barrier()"
    script(tmp_path, source, "trainer.py")
    (tmp_path / "trainer-1.0.dist-info").mkdir()
    (tmp_path / "trainer-1.0.dist-info" / "RECORD").write_text("trainer.py,,\n")
    done = run([sys.executable, script(tmp_path, TRAIN)])
    assert done.stdout.startswith(str(tmp_path / "torch")), done.stderr
    assert "at train.py:9 " in done.stdout
