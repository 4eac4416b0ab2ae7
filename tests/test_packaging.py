"""Installed away from the checkout, from a wheel or from git, abreast runs the tour."""

import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from harness import ROOT, own_lines, run, script

TOUR = """
    import json

    import abreast, torch
    import torch.nn.functional as F
    from torch.utils.data import TensorDataset

    world = abreast.init(seed=0)
    points = torch.randn(1300, 8)
    train_set, test_set = (TensorDataset(x, x[:, :3].argmax(1)) for x in points.split(1000))

    model = world.replicate(torch.nn.Linear(8, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    train = world.loader(train_set, batch_size=256, shuffle=True)

    state = {"model": model, "optimizer": optimizer, "train": train}
    saver = world.checkpointer("runs/a", state, every=500)
    restored = saver.restore()

    for epoch in range(train.epoch, 10):
        for batch in train:
            for x, y in batch:
                F.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
    saver.save()

    model.eval()
    hits = world.map(lambda xy: model(xy[0]).argmax(1) == xy[1], world.loader(test_set, 1024))
    facts = {"restored": restored, "steps": train.step, "hits": hits.tolist()}
    facts["compiled"] = abreast.session.connect().is_compiled
    world.print(json.dumps({**facts, "imported": world.gather(abreast.__file__)}))
"""


def succeed(command, **options):
    done = run(command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


CAN_COMPILE = sys.platform == "linux" and bool(shutil.which("cc"))
COMPILED = {
    Path("abreast/comm/backends/_exchange.abi3.so"),
    Path("abreast/model/_norm_kernels.abi3.so"),
}


@pytest.fixture(scope="module", params=["with a compiler", "without one"])
def environment(request):
    if request.param == "with a compiler" and not CAN_COMPILE:
        pytest.skip("needs Linux and a C compiler")
    return {"ABREAST_COMPILED": "1"} | ({"CC": "/no/cc"} if request.param == "without one" else {})


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the working tree, which need not be a git checkout."""
    folder = tmp_path_factory.mktemp("source") / "abreast"
    ignored = shutil.ignore_patterns("__pycache__", "*.so", "*.egg-info")
    for name in ("src", "tests", "examples"):
        shutil.copytree(ROOT / name, folder / name, ignore=ignored)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, environment, tmp_path_factory):
    """Built from the source archive, as a release is."""
    folder = tmp_path_factory.mktemp("dist")
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source]
    succeed(build, env=environment)
    (built,) = folder.glob("*.whl")
    return built


def install(requirement, folder, environment):
    """Install it beside this environment's torch, and return a function that runs the tour."""
    site = folder / "site"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    pip = [sys.executable, "-m", "pip", "install", *offline, "--target", site, requirement]
    succeed(pip, env=environment)
    script(folder, TOUR)

    def tour(n):
        command = [site / "bin" / "abreast", "run", "-n", n, "train.py"]
        output = succeed(command, cwd=folder, env={**environment, "PYTHONPATH": str(site)})
        (facts,) = map(json.loads, own_lines(output))
        assert facts.pop("imported") == [str(site / "abreast" / "__init__.py")] * n
        assert facts.pop("compiled") == (n > 1 and "CC" not in environment)
        assert facts["steps"] == 40
        assert len(facts["hits"]) == 300 and sum(facts["hits"]) > 270
        return facts

    return tour


def test_the_wheel_suits_any_python_and_is_typed_and_licensed(wheel, source, environment):
    assert "-cp310-abi3-" in wheel.name or wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        (licence,) = (name for name in names if name.endswith(".dist-info/licenses/LICENSE"))
        assert archive.read(licence) == (ROOT / "LICENSE").read_bytes()
    modules = {path.relative_to(source / "src") for path in (source / "src").rglob("*.py")}
    content = {Path(name) for name in names if ".dist-info/" not in name}
    others = {Path("abreast/py.typed"), Path("abreast/insight/trace/page.css")}
    assert content == modules | others | (set() if "CC" in environment else COMPILED)


def test_from_a_wheel_the_tour_runs_and_resumes_at_another_count(wheel, tmp_path, environment):
    tour = install(wheel, tmp_path, environment)

    first, again = tour(n=2), tour(n=1)

    assert not first["restored"]
    assert again == {**first, "restored": True}


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_from_a_git_url_the_tour_runs(source, tmp_path, monkeypatch, environment):
    # Under a git hook these name the real repository, which must not get our commit.
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    repository = shutil.copytree(source, tmp_path / "repository")
    git = ["git", "-C", repository, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], ["commit", "-m", "The working tree"]):
        succeed([*git, *words])

    assert not install(f"git+{repository.as_uri()}", tmp_path, environment)(n=2)["restored"]
