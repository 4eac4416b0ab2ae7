"""The commands and the demo on a GPU."""

import json
import re
import sys

from harness import ABREAST, ROOT, run
from tests.gpu.ways import GPU, KIND, environment, needs_a_gpu, needs_cuda, only_if_thorough, some
from tests.insight.test_check import around, write

pytestmark = needs_a_gpu


@needs_cuda
def test_the_demo_gives_one_hash(tmp_path):
    command = [sys.executable, ROOT / "examples" / "demo.py", "--epochs", "4"]
    done = run(command, cwd=tmp_path, env=environment())

    assert done.returncode == 0, done.stdout + done.stderr
    one, three = re.findall(r"^ +\d +([\d.]+)%  ([0-9a-f]{16})$", done.stdout, re.MULTILINE)
    assert one == three and float(one[0]) >= 97


@some("device", ["auto"], [GPU])
def test_the_doctor_finds_and_tries_it(device):
    done = run([*ABREAST, "doctor"], env=environment(device))
    print(done.stdout)
    assert done.returncode == 0, done.stdout + done.stderr
    assert KIND in done.stdout


@only_if_thorough
@some(("layer", "code"), [("nn.BatchNorm1d(32)", 0)], [("nn.Dropout()", 1)])
def test_check_tells_right_from_wrong(tmp_path, layer, code):
    train = write(tmp_path, model=around(layer), epochs=2)
    done = run([*ABREAST, "check", "-n", "1,3", train], cwd=tmp_path, env=environment())
    print(done.stdout)
    assert done.returncode == code, done.stdout + done.stderr
    assert ("micro_batch_size" in done.stdout) == bool(code)


@only_if_thorough
def test_a_run_is_traced(tmp_path):
    command = [*ABREAST, "run", "-n", "2", "--trace", "run.json", write(tmp_path, epochs=2)]
    done = run(command, cwd=tmp_path, env=environment())
    print(done.stdout, done.stderr)
    assert done.returncode == 0, done.stderr
    events = json.loads((tmp_path / "run.json").read_text())["traceEvents"]
    assert len({event["pid"] for event in events if event["ph"] == "X"}) == 2
