"""The bar on a real terminal, and the lines in a log."""

import fcntl
import logging
import os
import pty
import re
import struct
import sys
import termios
import time
from unittest import mock

import pyte
import pytest
from tqdm import tqdm

import abreast
from abreast.data import progress
from abreast.launch import link
from abreast.launch.bar import Reading, TerminalBar
from harness import ABREAST, failure, launch, script
from terminal import WIDTH, Terminal

BAR = r"{}: +\d+%\|.+\| {}, [\d,.]+ {}/s, \d\d:\d\d left"


def gate(folder):
    """Give scripts in `folder` a `gate.wait`, and return what ends one call of it."""
    source = f"""
        import os, time
        def wait():
            while not os.path.exists(path := {str(folder / "open")!r}):
                time.sleep(0.01)
            os.rmdir(path)
    """
    script(folder, source, "gate.py")
    return (folder / "open").mkdir


def test_under_abreast_run_one_bar_stays_below_what_the_ranks_print(tmp_path):
    source = """
        import os, time
        import abreast
        from gate import wait

        def hold(item):
            time.sleep(0.11)
            if item == 1:
                wait()

        world = abreast.init()
        for step, batch in enumerate(world.loader(range(80), 8, progress=True)):
            for piece in batch:
                time.sleep(0.11)
            print("out", world.rank, step)
            os.write(2, b"err %d %d\\n" % (world.rank, step))
            if step == 3 and world.is_main:
                wait()
            if step == 5:
                world.on_main(world.map, hold, range(3))
    """
    command = [*ABREAST, "run", "-n", 2, "--log-dir", tmp_path, script(tmp_path, source)]
    let_through = gate(tmp_path)
    with Terminal(command) as terminal:
        for bar in BAR.format("epoch 0", "4/10", "samples"), BAR.format("map", "1/3", "items"):
            terminal.wait_for(bar)
            assert sum("left" in line for line in terminal.lines) == 1
            let_through()
        assert terminal.end() == 0

    printed = [f"{s} {rank} {step}" for s in ("err", "out") for rank in "01" for step in range(10)]
    assert sorted(terminal.lines) == printed
    log = (tmp_path / "rank0.log").read_text()
    assert re.findall(r"^epoch 0: (\d+)/10", log, re.MULTILINE) == ["0", "10"]
    assert "\x1b" not in log


def test_a_bar_of_the_users_own_leaves_nothing_in_other_lines(tmp_path):
    source = """
        import os
        from gate import wait
        if os.environ["RANK"] == "1":
            print("\\rwaiting for long", end="")
            wait()
            os.write(2, b"short\\n")
            wait()
            print("\\rfinished")
    """
    let_through = gate(tmp_path)
    with Terminal([*ABREAST, "run", "-n", 2, script(tmp_path, source)]) as terminal:
        for line in "waiting for long", "short":
            terminal.wait_for(line)
            let_through()
        assert terminal.end() == 0
    assert terminal.lines[0] == "short" and terminal.lines[1].startswith("finished")


def test_the_bar_leaves_the_line_to_tqdm():
    ours, theirs = pty.openpty()
    with open(ours, "rb", 0) as screen, open(theirs, "w") as terminal:
        bar = TerminalBar(terminal)
        with tqdm(file=terminal):
            bar.show(1, Reading("hidden", 1, 2))
        bar.show(1, Reading("shown", 1, 2))
        written = b""
        while b"shown" not in written:
            written += screen.read(2**16)
    assert b"hidden" not in written


def test_ranks_that_share_a_terminal_as_under_torchrun_keep_their_lines_whole():
    def main(name):
        world = abreast.init()
        terminal = os.open(name, os.O_WRONLY | os.O_NOCTTY)
        for descriptor in (1, 2):
            os.dup2(terminal, descriptor)
        logging.basicConfig(format="%(message)s", force=True)
        with mock.patch.object(link, "is_supervised", lambda: False):
            for step, _ in enumerate(world.loader(range(12), 2)):
                print("print", world.rank, step)
                logging.warning("log %d %d", world.rank, step)
                world.map(time.sleep, [0.06] * 4)
                if step == 2 and world.is_main:
                    os.write(1, b"unannounced\n")
                world.barrier()
        return "write" in vars(sys.stdout), sys.stdout.write_through

    ours, theirs = pty.openpty()
    with open(ours, "rb", 0) as screen, open(theirs, "rb", 0):
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 40, WIDTH, 0, 0))
        results = launch(main, os.ttyname(theirs), n=2, env={"TERM": "xterm"})
        os.set_blocking(ours, False)
        written = b"".join(iter(lambda: screen.read(2**16), None))
    shown = pyte.Screen(WIDTH, 40)
    pyte.ByteStream(shown).feed(written)
    lines = [line.rstrip() for line in shown.display if line.strip()]

    assert results == [(False, True)] * 2
    # A write that Python does not see leaves the bar above it, but both are whole.
    at = lines.index("unannounced")
    assert re.fullmatch(BAR.format("epoch 0", "2/6", "samples"), lines[at - 1])
    del lines[at - 1 : at + 1]
    assert sorted(lines) == [
        f"{s} {r} {n}" for s in ("log", "print") for r in "01" for n in range(6)
    ]


def on_a_clock(env, **options):
    """Run epochs of four 8-sample batches that take 4 s each, with a long pause after each."""

    def main():
        world, now = abreast.init(), 0.0
        progress.monotonic = lambda: now
        loader = world.loader(range(32), 8, **options)
        for _ in range(5):
            for _ in loader:
                now += 4
            now += 1000

    launch(main, n=2, env=env)


@pytest.mark.parametrize(
    ("env", "options", "lines"),
    [
        (
            {},
            {},
            ["epoch 1: 4/4, 2 samples/s, 00:00 left", "epoch 3: 4/4, 2 samples/s, 00:00 left"],
        ),
        ({"ABREAST_PROGRESS": "1m"}, {"steps": 20}, ["step: 15/20, 2 samples/s, 00:20 left"]),
        ({"ABREAST_PROGRESS": "off"}, {"progress": True}, []),
        ({}, {"progress": False}, []),
    ],
)
def test_a_log_gets_sparse_plain_lines_about_the_whole_job(capfd, env, options, lines):
    on_a_clock(env, **options)
    assert capfd.readouterr().err.splitlines() == lines


def test_a_mistyped_variable_is_named():
    error = failure(lambda: abreast.init().loader(range(4), 2), n=1, env={"ABREAST_PROGRESS": "y"})
    assert "ABREAST_PROGRESS='y' is not a number of seconds" in str(error)


@pytest.mark.parametrize("total", [None, 0, 5, 1000])
def test_the_bar_fills_any_width_exactly(total):
    reading = Reading("epoch 12", 7, total, 1234.5, "samples", 4000.0)
    for width in range(1, 130):
        assert len(reading.picture(width)) == width
        assert reading.picture(width, plain=True).isascii()
