"""`abreast checkpoints`."""

import os
import re
import sys
from datetime import datetime, timedelta, timezone

import fsspec
import torch

from abreast.checkpoint import layout
from abreast.checkpoint.directory import Directory
from abreast.cli import main
from harness import run
from tests.checkpoint.runs import rewrite_manifest


def fill(folder):
    directory, entries = Directory(folder), {"w": torch.zeros(500_000), layout.OWN: {}}
    for name, label in (
        (None, layout.Label(10)),
        ("best", layout.Label(12, finite=False)),
        (None, layout.Label(17, rescue=True)),
    ):
        directory.publish(directory.plan(name, label.step), entries, label)
    directory.close()
    (folder / "plots").mkdir()
    (folder / "notes.txt").write_text("mine")
    then = datetime.now(timezone.utc) - timedelta(hours=3)
    for name in ("best", "save-000001-step-10", "save-000002-step-17"):
        rewrite_manifest(folder / name, created=then.isoformat())


def listed(capsys, *arguments):
    code = main(["checkpoints", *map(str, arguments)])
    printed = capsys.readouterr()
    return code, [re.split(r"  +", line) for line in (printed.out + printed.err).splitlines()]


def test_it_lists_step_age_size_and_kind_and_verify_finds_damage(tmp_path, capsys):
    fill(tmp_path)
    expected = [
        ["name", "step", "age", "size", "kind"],
        ["save-000001-step-10", "10", "3.0 h", "2.0 MB", "regular"],
        ["save-000002-step-17", "17", "3.0 h", "2.0 MB", "rescue"],
        ["best", "12", "3.0 h", "2.0 MB", "named", "its parameters are not finite"],
    ]
    memory, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    memory.put(str(tmp_path), f"/{tmp_path.name}", recursive=True)
    for directory in (tmp_path, url):
        assert listed(capsys, directory) == (0, expected)
        assert listed(capsys, directory, "--verify")[0] == 0
    memory.rm(url, recursive=True)
    assert listed(capsys, tmp_path / "best") == (0, [expected[0], expected[3]])

    os.truncate(tmp_path / "save-000001-step-10" / "w.pt", 5)
    (tmp_path / "best" / "manifest.json").unlink()
    code, (_, first, second, best) = listed(capsys, tmp_path, "--verify")
    assert code == 1 and first[-1].startswith("damaged: w.pt has 5 bytes instead of")
    assert (second[-1], best[-1]) == ("ok", "damaged: manifest.json is missing")


def test_bad_input_is_named_and_nothing_is_made(tmp_path, capsys):
    for arguments, code, words in (
        ([tmp_path / "missing"], 2, "is not a directory"),
        ([tmp_path], 0, "there are none"),
        ([tmp_path, "--verify"], 1, "there are none"),
        (["nowhere://me:hidden@a/b"], 1, "nowhere://a/b cannot be read: ValueError: Protocol"),
        (["memory://a", "--storage-options", "secret=hidden"], 2, "takes JSON"),
    ):
        ended, ((line,),) = listed(capsys, *arguments)
        assert ended == code and words in line and "hidden" not in line
    assert not os.listdir(tmp_path)


def test_it_does_without_torch(tmp_path):
    fill(tmp_path)
    code = "import sys; sys.modules['torch'] = None; from abreast.cli import main; exit(main())"
    ended = run([sys.executable, "-c", code, "checkpoints", tmp_path, "--verify"])
    assert (ended.returncode, ended.stdout.count(" ok")) == (0, 3), ended.stderr
