"""`abreast run --trace` says where the time went, however the run ends."""

import argparse
import json
import os
import re
import shutil
from itertools import pairwise

import numpy as np
import pytest

from abreast.cli import run as command
from abreast.insight.trace import tracing
from abreast.insight.trace.verdict import judge
from harness import ABREAST, fork_server, run, script

SCRIPT = """
import os, signal, sys, time, torch, abreast
world = abreast.init(seed=0)
model = world.replicate(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def collate(rows):
    {loading}
    return torch.stack(rows)

train = world.loader(list(torch.randn(60, 2)), 6, steps={steps}, collate_fn=collate)
{before}
for batch in train:
    for x in batch:
        model(x).mean().backward()
    optimizer.step()
    {after}
"""
HOSTILE = "</title><script>document.title='pwned'</script><img src=x onerror=alert(1)>"


@pytest.fixture
def trace(tmp_path, monkeypatch):
    """Run the command with quick ranks, and return its exit code and the trace."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ABREAST_DEVICE", "cpu")

    def traced(*words, n=2, source=SCRIPT, steps=20, loading="", before="", after=""):
        text = source.format(steps=steps, loading=loading, before=before, after=after)
        script(tmp_path, text)
        parser = argparse.ArgumentParser()
        command.register(parser)
        typed = ["-n", str(n), "--trace", "out/run.json", *(words or ["train.py"])]
        code = command.execute(parser.parse_args(typed), fork_server().start)
        return code, json.loads((tmp_path / "out" / "run.json").read_text())

    return traced


def slices(trace, rank, name=None):
    own = (e for e in trace["traceEvents"] if e["ph"] == "X" and e["pid"] == rank + 1)
    return [event for event in own if name in (None, event["name"])]


def steps(trace, rank):
    return [e["args"]["step"] for e in slices(trace, rank, "computing") if "args" in e]


def test_a_rank_that_loads_slowly_is_named_and_every_moment_is_accounted_for(trace, capsys):
    code, found = trace(
        n=3,
        loading="time.sleep(0.1 * (world.rank == 2))",
        before="saver = world.checkpointer('saved', {'train': train}, every=8)",
    )
    assert code == 0
    verdict = r"rank 2 is the straggler: \d+% of its time is loading\. See out/run.html"
    assert re.search(verdict, capsys.readouterr().err)
    for rank, totals in enumerate(found["otherData"]["seconds"]):
        own = slices(found, rank)
        assert all(a["ts"] + a["dur"] == b["ts"] for a, b in pairwise(own))
        assert steps(found, rank) == list(range(1, 21))
        assert len(slices(found, rank, "saving")) == 2
        for name, seconds in totals.items():
            spent = sum(event["dur"] for event in slices(found, rank, name)) / 1e6
            assert spent == pytest.approx(seconds, abs=1e-3)
        assert totals["loading"] >= 2 if rank == 2 else totals["waiting"] > 1


def test_waiting_ends_when_the_last_rank_arrives(trace):
    after = "time.sleep(0.4 * world.rank); world.barrier()"
    _, found = trace(n=3, steps=1, after=after)

    def in_barrier(rank):
        return [e for e in slices(found, rank) if e.get("args") == {"call": "world.barrier()"}]

    arrival = max(in_barrier(rank)[0]["ts"] for rank in range(3))
    waiting, exchanging = in_barrier(0)
    assert (waiting["name"], exchanging["name"]) == ("waiting", "exchanging")
    assert abs(exchanging["ts"] - arrival) <= 1


def test_start_up_is_left_out_of_a_script_without_a_loader(trace):
    source = SCRIPT.replace("in train:", "in torch.randn(9, 1, 1, 2):")
    _, found = trace(source=source, before="time.sleep(1 - world.rank)", after="time.sleep(0.01)")
    for rank, totals in enumerate(found["otherData"]["seconds"]):
        assert totals["starting"] >= 1 and totals["computing"] >= 0.09
        assert slices(found, rank, "exchanging")


def test_a_long_run_keeps_its_ends_and_its_totals_in_a_bounded_file(trace, monkeypatch):
    monkeypatch.setattr(tracing, "_CHUNKS_OF_ALL_RANKS", 1024)
    _, found = trace(steps=600, loading="time.sleep(0.5 * (train.step == 250))")
    for rank, totals in enumerate(found["otherData"]["seconds"]):
        own, numbers = slices(found, rank), steps(found, rank)
        assert len(own) <= 3 * 512
        assert (numbers[0], numbers[-1]) == (1, 600) and 251 not in numbers
        assert sum(b - a != 1 for a, b in pairwise(numbers)) == 1
        assert totals["loading"] >= 0.5
        end = (own[-1]["ts"] + own[-1]["dur"]) / 1e6
        assert sum(totals.values()) == pytest.approx(end, abs=1e-3)
    assert 0 < sum(event["ph"] == "C" for event in found["traceEvents"]) <= 400


@pytest.mark.parametrize(
    ("ending", "code", "told"),
    [
        ("1 / 0", 1, "ZeroDivisionError"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "rank 1 was killed by SIGKILL"),
        ("os.kill(int(sys.argv[1]), signal.SIGINT); time.sleep(100)", 130, "stopped by SIGINT"),
    ],
)
def test_a_run_that_ends_badly_is_traced_to_its_last_step(trace, tmp_path, ending, code, told):
    after = f"if (world.rank, train.step) == (1, 7): {ending}"
    ended, found = trace("train.py", str(os.getpid()), after=after)
    assert ended == code
    assert steps(found, 1) == list(range(1, 8))
    assert told in (tmp_path / "out" / "run.html").read_text()


def test_each_attempt_has_a_trace_of_its_own(trace, tmp_path):
    after = "assert train.step < 3 or os.path.exists('out/run-attempt1.html')"
    code, last = trace("--restarts", "2", "train.py", after=after)
    first = json.loads((tmp_path / "out" / "run-attempt1.json").read_text())
    assert (code, len(steps(first, 0)), len(steps(last, 0))) == (0, 3, 20)


def test_a_script_that_never_joins_is_said_to_have_not(tmp_path):
    done = run([*ABREAST, "run", "-n", 2, "--trace", tmp_path / "t", script(tmp_path, "")])
    assert done.returncode == 0
    assert "ranks 0-1 never came through `abreast.init()`" in done.stderr
    assert (tmp_path / "t.html").exists()


def test_a_trace_that_cannot_be_written_does_not_fail_the_run(tmp_path):
    path = script(tmp_path, "import os; os.rmdir('gone')")
    done = run([*ABREAST, "run", "-n", 1, "--trace", "gone/t.json", path], cwd=tmp_path)
    assert done.returncode == 0
    assert done.stderr.startswith("abreast: the trace could not be written to gone/t.json")


@pytest.mark.parametrize(
    ("percents", "headline"),
    [
        ([[2, 90, 3, 5, 0], [3, 86, 6, 5, 0]], "nothing stands out: 88% of the time is computing"),
        ([[0, 95, 0, 5, 0], [0, 45, 50, 5, 0]], "rank 0 is the straggler: 95% of its time is comp"),
        ([[60, 40, 0, 0, 0], [0, 40, 60, 0, 0], [58, 40, 2, 0, 0]], "ranks 0, 2 are stragglers"),
        ([[70, 30, 0, 0, 0], [50, 30, 20, 0, 0]], "loading holds the run back: 60%"),
        ([[0, 60, 40, 0, 0], [0, 58, 42, 0, 0]], "the ranks take turns at being late: 41%"),
        ([[0, 50, 0, 50, 0], [0, 50, 0, 50, 0]], "exchanging holds the run back: 50%"),
        ([[0, 70, 0, 0, 30]], "saving holds the run back: 30%"),
    ],
)
def test_the_verdict_names_what_costs_most(percents, headline):
    assert judge(np.array(percents) / 100)[0].headline.startswith(headline)


PADDED = """
import time, torch, abreast
world = abreast.init(seed=0)
w = world.replicate(torch.nn.Parameter(torch.ones(())))
lengths = {before}
rows = [torch.arange(1.0, length + 1) for length in lengths]
pad = lambda rows: torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
for batch in world.loader(rows, 8, steps={steps}, collate_fn=pad, {loading}):
    for x in batch:
        time.sleep(x.numel() * 1e-4)
        (w * x).mean().backward()
"""


@pytest.mark.parametrize(
    ("lengths", "options", "headline"),
    [
        ("[100, 5, 5, 5] * 2", "", "padding holds the run back: 71% of each piece"),
        ("[100] * 4 + [5] * 4", "", "the pieces are uneven"),
        ("[100, 5, 5, 5] * 2", "lengths=lengths, max_tokens=100", None),
    ],
)
def test_padding_and_uneven_pieces_are_named_with_the_arguments_that_mend_them(
    trace, tmp_path, lengths, options, headline
):
    trace(source=PADDED, before=lengths, loading=options)

    page = (tmp_path / "out/run.html").read_text().lower()
    if headline is None:
        assert "padding holds" not in page and "are uneven" not in page
    else:
        assert headline in page and "max_tokens=" in page


@pytest.fixture
def tab():
    playwright = pytest.importorskip("playwright.sync_api")
    found = shutil.which("chromium") or shutil.which("google-chrome")
    if found is None:
        pytest.skip("there is no browser: install chromium")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=found, args=["--no-proxy-server"])
        yield browser.new_page(offline=True, viewport={"width": 400, "height": 800})
        browser.close()


def test_in_a_browser_the_page_draws_the_shares_and_names_stay_text(trace, tmp_path, tab):
    _, found = trace(
        "train.py",
        HOSTILE + "\udcff",
        loading="time.sleep(0.1 * world.rank)",
        after="assert train.step < 15, sys.argv[1]",
    )
    heard = []
    for event in ("request", "console", "pageerror", "dialog"):
        tab.on(event, lambda what: heard.append(what))
    address = (tmp_path / "out" / "run.html").as_uri()
    tab.goto(address)

    assert [getattr(what, "url", what) for what in heard] == [address]
    assert tab.locator("script, img").count() == 0
    assert "<img src=x onerror=alert(1)>" in tab.title()
    assert HOSTILE in tab.inner_text("pre")
    assert tab.inner_text("h1") == found["otherData"]["verdict"]
    assert tab.evaluate("document.documentElement.scrollWidth") == 400

    totals = found["otherData"]["seconds"][1]
    share = totals["loading"] / (sum(totals.values()) - totals["starting"])
    bar = tab.locator("#shares .bar").nth(1)
    drawn = bar.locator(".loading").bounding_box()["width"] / bar.bounding_box()["width"]
    assert drawn == pytest.approx(share, abs=0.01)
    for picture in ("#whole", "#close"):
        shape = tab.locator(f"{picture} svg").nth(1).locator(".loading").last
        assert shape.evaluate("e => getComputedStyle(e).fill") == "rgb(230, 159, 0)"
        assert shape.bounding_box()["height"] > 10
