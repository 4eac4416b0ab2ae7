"""The examples for the two trainers learn, and give what one process gives."""

import re
import sys

import pytest

from harness import ROOT, run

pytestmark = pytest.mark.timeout(400)


def test_lightning_starts_its_own_processes_and_ends_on_the_bits_of_one(job, tmp_path):
    (digest,) = job("example_jobs.run", "with_lightning.py", ["--epochs", 3], "digest", n=1)
    command = [sys.executable, ROOT / "examples/with_lightning.py", "--epochs", 3, "--devices", 2]
    done = run(command, cwd=tmp_path, env={"OMP_NUM_THREADS": "1"}, timeout=300)

    assert done.returncode == 0, done.stderr
    ((accuracy, found),) = re.findall(r"accuracy ([\d.]+)%, weights (\w+)", done.stdout)
    assert float(accuracy) > 90 and found == digest


def test_the_trainer_learns_the_manual_alike_at_any_count(job, tmp_path):
    arguments = ["--steps", 12, "--folder", tmp_path]
    (one,), two = (
        job("example_jobs.run", "with_transformers.py", arguments, "loss", n=n) for n in (1, 2)
    )

    assert one < 4  # A model that knows nothing has 5.95.
    assert two == pytest.approx([one] * 2, abs=1e-5)
    assert (tmp_path / "model.safetensors").exists()
