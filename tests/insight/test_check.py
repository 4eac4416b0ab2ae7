"""`abreast check` passes right scripts, and names what is wrong with the others."""

import re
import signal
import textwrap

import pytest

from abreast.insight.check.inquiry import check
from harness import ABREAST, Job, fork_server, run, script

SCRIPT = """\
import os, sys, time
import numpy as np, torch, torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
import abreast

world = abreast.init({init})
inputs, labels = torch.randn(96, 8), torch.randint(4, (96,))
{data}
dataset = TensorDataset(inputs, labels)
model = {wrap}({model})
optimizer = {optimizer}
train = {loader}
{before}
for epoch in range({epochs}):
    for batch in train:
{step}
"""
STEP = """\
for x, y in batch:
    {backward}
{late}
optimizer.step()
optimizer.zero_grad()
{after}"""
FLAT = "x, y = batch; F.cross_entropy(model(x), y).backward(); optimizer.step(); model.zero_grad()"
OWN = "DataLoader(dataset, {}, sampler=DistributedSampler(dataset, world.size, world.rank))"
DDP = "(nn.parallel.DistributedDataParallel if world.size > 1 else lambda model: model)"
PADDED = "labels[torch.rand(96) < 0.4] = -100; labels[::4] = 1"
USUAL = {
    "init": "seed=0",
    "data": "",
    "wrap": "world.replicate",
    "model": "nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))",
    "optimizer": "torch.optim.Adam(model.parameters(), lr=0.01)",
    "loader": "world.loader(dataset, 20, shuffle=True)",
    "before": "",
    "epochs": 100,
    "backward": "F.cross_entropy(model(x), y).backward()",
    "late": "",
    "after": "",
}


def around(layer):
    return f"nn.Sequential(nn.Linear(8, 32), {layer}, nn.ReLU(), nn.Linear(32, 4))"


def write(folder, step=STEP, **changes):
    parts = USUAL | changes
    body = textwrap.indent(step.format(**parts), 8 * " ")
    return script(folder, SCRIPT.format(step=body, **parts))


@pytest.fixture
def ask(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ABREAST_DEVICE", "cpu")

    def answer(counts=(1, 3), steps=4, timeout=150, **changes):
        task = ["script", write(tmp_path, **changes)]
        return check(task, counts, steps, timeout, start=fork_server().start)

    return answer


RIGHT = {
    "BatchNorm and fused AdamW": {
        "model": around("nn.BatchNorm1d(32)"),
        "optimizer": "torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)",
        "late": "nn.utils.clip_grad_norm_(model.parameters(), 0.1)",
        "steps": 20,
    },
    "dropout in micro-batches, with workers": {
        "model": around("nn.Dropout()"),
        "loader": "world.loader(dataset, 20, micro_batch_size=6, shuffle=True, num_workers=1)",
        "counts": (1, 2),
        "steps": 3,
    },
    "a counted mean": {
        "data": PADDED,
        "backward": "world.backward(F.cross_entropy(model(x), y), count=(y >= 0).sum())",
    },
    "a flat script": {"loader": OWN.format("24 // world.size"), "step": FLAT},
    "DDP itself": {"loader": OWN.format("24 // world.size"), "step": FLAT, "wrap": DDP},
    "a sharded optimizer": {"before": "world.shard_optimizer(optimizer)"},
    "a sharded model": {"wrap": "world.shard_model", "counts": (1, 2)},
    "an export on the side": {"before": "torch.export.export(model, (inputs,))"},
    "several loaders": {
        "before": "other = iter(world.loader(dataset, 2, steps=99))",
        "late": "for x, y in next(other): model(x).square().mean().backward()",
        "after": "world.map(lambda xy: model(xy[0]), world.loader(dataset, 16 * world.size))",
    },
    "autocast": {
        "backward": "F.cross_entropy(torch.autocast('cpu')(model)(x).float(), y).backward()"
    },
}


@pytest.mark.parametrize("name", RIGHT)
def test_rounding_is_no_false_alarm(ask, name):
    code, text = ask(**RIGHT[name])
    assert code == 0, text
    largest = float(re.search(r"largest difference is (\S+) of its size, in the", text)[1])
    assert 0 < largest < (0.04 if name == "autocast" else 2e-5)


def test_a_jump_that_rounding_sets_off_is_no_false_alarm(ask):
    # As at a ReLU's corner: which side a weight is on turns on its last bit.
    before = "corner = model[0].weight[0, 0].item() * (1 + 1e-7 * (world.size - 2))"
    late = "model[2].bias.grad *= 1 + 0.01 * (model[0].weight[0, 0].item() > corner)"
    code, text = ask(before=before, late=late, steps=1)
    assert code == 0, text
    assert "The model magnifies rounding" in text


@pytest.mark.parametrize(("source", "code"), [("(1e7 * model[0].weight[:, 0]).sin()", 0), ("1", 1)])
def test_a_faint_gradient_may_be_rougher_only_if_it_is_noise(ask, source, code):
    # The first is like that of a bias before BatchNorm, which the weights' last bits decide.
    late = f"model[0].bias.grad[:] = 1e-6 * world.size**2 * {source}"
    assert ask(late=late, steps=1).code == code


def test_bitwise_runs_agree_to_the_bit_and_a_short_script_says_so(ask):
    loader = "world.loader(dataset, 48, micro_batch_size=8)"
    code, text = ask((1, 2, 3), init="seed=0, bitwise=True", loader=loader, epochs=1)
    assert code == 0
    assert "1, 2 and 3 processes agree bit for bit over 2 steps, which is all" in text


WRONG = {
    "the batch size depends": {"loader": "world.loader(dataset, 8 * world.size)"},
    "the learning rate depends": {
        "optimizer": "torch.optim.Adam(model.parameters(), lr=0.01 * world.size)"
    },
    "the loss is summed": {"backward": "F.cross_entropy(model(x), y, reduction='sum').backward()"},
    "a mean over something other than": {  # With a wrong count, which the audit takes on trust.
        "data": PADDED,
        "backward": "world.backward(F.cross_entropy(model(x), y), count=len(x))",
    },
    "as dropout does": {"model": around("nn.Dropout(0.1)")},
    "statistics are taken over one piece": {
        "backward": "F.cross_entropy(model(x - x.mean(0)), y).backward()"
    },
    "each run has another seed": {"init": ""},
    "escapes the seed": {"data": "inputs += np.random.default_rng().normal()"},
    "each rank loads a batch of its own": {"loader": OWN.format(8), "step": FLAT, "wrap": DDP},
    "are not replicated": {"loader": OWN.format("24 // world.size"), "step": FLAT, "wrap": ""},
    "NaN in one run alone": {
        "loader": "world.loader(dataset, 4)",
        "backward": "F.cross_entropy(model(x / x.std(0)), y).backward()",
    },
    "their order depend": {"loader": "world.loader(dataset, 20, shuffle=True, seed=world.size)"},
    "changed before the step": {"late": "for p in model.parameters(): p.grad /= world.size"},
    "the buffer is updated": {
        "before": "model.register_buffer('mean', torch.zeros(8)); "
        "world.replicate(model, buffers='first')",
        "backward": "model.mean += x.mean(0); F.cross_entropy(model(x), y).backward()",
    },
    "the number of steps depends": {"after": "if train.step == 4 // world.size: sys.exit()"},
}


@pytest.mark.parametrize("cause", WRONG)
def test_each_mistake_is_told_from_the_others(ask, cause):
    code, text = ask(**WRONG[cause])
    assert code == 1
    assert [other for other in WRONG if other in " ".join(text.split())] == [cause], text


@pytest.mark.parametrize("cause", ["the loss is summed", "as dropout does"])
def test_a_sharded_models_mistake_is_named_too(ask, cause):
    code, text = ask((1, 2), wrap="world.shard_model", **WRONG[cause])
    assert code == 1 and cause in " ".join(text.split()), text


CLOSURE = """\
def closure():
    optimizer.zero_grad()
    for x, y in batch:
        {backward}
optimizer.step(closure)"""


def test_a_step_with_a_closure_is_judged_as_one_without(ask):
    code, text = ask((1, 2), step=CLOSURE)
    assert code == 0 and "over 4 steps" in text, text
    code, text = ask((1, 2), step=CLOSURE, **WRONG["the loss is summed"])
    assert code == 1 and "part at step 1" in text and "the loss is summed" in text, text


def test_a_slight_late_mistake_is_placed_at_its_step_and_parameter(ask):
    late = "if train.step == 4: model[2].bias.grad *= 1 + world.size / 1000"
    code, text = ask(late=late)
    assert code == 1
    assert "1 and 3 processes part at step 4 (train.py:20)" in text
    assert "the gradient of 2.bias differs by 0.2%\n" in text


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({"epochs": 0, "before": "print('no data')"}, "took no step.*no data"),
        ({"backward": "model(x)"}, "no step had a gradient"),
        ({"data": "inputs[:] = torch.nan"}, "weights are NaN after step 1"),
        ({"init": "sys.exit()"}, "without calling `abreast.init"),
        ({"after": "assert world.rank < 2"}, "failed with 3 processes.*rank 2 raised at train"),
        ({"after": "if world.size > 1: os._exit(0)"}, "with 3 processes, the script ends|failed"),
        ({"after": "time.sleep(1000)", "timeout": 3}, "no step came for 3 s.*rank 0"),
    ],
)
def test_a_script_that_does_not_train_does_not_pass(ask, changes, told):
    code, text = ask(**changes)
    assert code == 1
    assert re.search(told, text, re.DOTALL), text


def test_checkpoints_are_neither_read_nor_touched(ask, tmp_path):
    damaged = tmp_path / "runs" / "save-000001-step-7" / "manifest.json"
    damaged.parent.mkdir(parents=True)
    damaged.write_text("reading this would raise")
    before = """\
savers = [world.checkpointer(d, {"m": model, "t": train}, every=2) for d in ("runs", "new")]
assert not any(saver.restore() for saver in savers)
import atexit; atexit.register(open, "final.pt", "w")"""

    def files():
        return {p: p.stat().st_mtime_ns for p in tmp_path.rglob("*") if p.name != "train.py"}

    found = files()
    code, text = ask((1, 2), before=before)
    assert code == 0, text
    assert files() == found


def test_the_command_passes_arguments_on_and_keeps_the_scripts_output_to_itself(tmp_path):
    path = write(tmp_path, before="assert sys.argv[1:] == ['--steps', 'x']; print('noise')")
    done = run([*ABREAST, "check", "-n", 2, "--steps", 2, path, "--steps", "x"])
    assert done.returncode == 0
    assert done.stdout.startswith("PASSED: 1 and 2 processes agree to rounding over 2 steps.\n")
    assert "noise" not in done.stdout + done.stderr


def test_ctrl_c_is_no_pass(tmp_path):
    source = "import os, time; os.kill(os.getppid(), 2); time.sleep(1000)"
    with Job([*ABREAST, "check", script(tmp_path, source)]) as job:
        assert job.end() == 128 + signal.SIGINT
    assert job.lines[-1] == "FAILED: the check was stopped."
