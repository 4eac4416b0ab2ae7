"""`breakpoint()` and `input()` on ranks whose output goes to pipes."""

import subprocess
import time

from harness import ABREAST, run, script
from terminal import Terminal

RUN = [*ABREAST, "run", "-n"]


def test_one_rank_is_debugged_for_longer_than_the_timeout(tmp_path):
    source = """
        import abreast

        world = abreast.init(timeout=2)
        for batch in world.loader(range(8), 2):
            for piece in batch:
                if piece.item() == 5:
                    breakpoint()
                    piece += 0
                total = world.sum(piece).item()
            world.print("total", total)
    """
    command = [*RUN, 2, script(tmp_path, source)]
    with Terminal(command, env={"ABREAST_TRANSPORT": "torch"}) as terminal:
        terminal.wait_for(r"\[rank 1\] \(Pdb\)")
        terminal.type("!print(piece.add_(100), 'now')")
        time.sleep(3)
        terminal.type("continue")
        assert terminal.end() == 0, "\n".join(terminal.lines)

    assert "tensor([105]) now" in terminal.lines
    totals = [line for line in terminal.lines if "total" in line]
    assert totals == ["total 1", "total 5", "total 109", "total 13"]
    assert not [line for line in terminal.lines if "abreast:" in line or "samples/s" in line]


def test_ranks_that_stop_at_once_take_turns(tmp_path):
    source = """
        import os, pdb
        rank, word = os.environ["RANK"], None
        pdb.set_trace() if rank == "2" else breakpoint()
        print("rank", rank, "heard", word)
    """
    with Terminal([*RUN, 3, script(tmp_path, source)]) as terminal:
        waiting = "012"
        while waiting:
            rank = terminal.wait_for(rf"\[rank ([{waiting}])\] \(Pdb\)")[1]
            terminal.type(f"word = 'é{rank}'\nc")
            waiting = waiting.replace(rank, "")
        assert terminal.end() == 0
    # Typing ahead is echoed at once, wherever the cursor is.
    assert all(any(f"rank {r} heard é{r}" in line for line in terminal.lines) for r in "012")


def test_a_question_shows_and_ctrl_c_at_a_prompt_ends_the_run(tmp_path):
    source = """
        import os, time
        if os.environ["RANK"] == "0":
            print("hello", input("name? "))
            breakpoint()
        time.sleep(1000)
    """
    with Terminal([*RUN, 2, script(tmp_path, source)]) as terminal:
        terminal.wait_for(r"\[rank 0\] name\?")
        terminal.type("world")
        terminal.wait_for(r"\[rank 0\] \(Pdb\)")
        terminal.process.sendintr()
        assert terminal.end() == 130
    assert terminal.lines[:2] == ["[rank 0] name? world", "hello world"]
    assert terminal.lines[-1] == "abreast: stopped by SIGINT."


STOPS_THRICE = """
    import os
    for step in range(3):
        if os.environ["RANK"] == "1":
            breakpoint()
            print("step", step)
"""


def test_with_nobody_there_a_breakpoint_is_reported_once_and_passed_over(tmp_path):
    done = run([*RUN, 2, script(tmp_path, STOPS_THRICE)])
    assert done.returncode == 0
    assert done.stdout.splitlines()[-3:] == ["step 0", "step 1", "step 2"]
    (notice,) = done.stderr.splitlines()
    assert notice.startswith("abreast: rank 1 stopped in the debugger at train.py:")


def piped(tmp_path, source, text):
    command = [*RUN, "2", script(tmp_path, source)]
    return subprocess.run(command, input=text, capture_output=True, text=True, timeout=60)


def test_commands_may_be_piped_in_and_quit_fails_the_run(tmp_path):
    done = piped(tmp_path, STOPS_THRICE, "c\np step + 40\nquit\n")
    assert "[rank 1] (Pdb) p step + 40\n41\n" in done.stdout
    assert done.returncode == 1
    assert done.stderr.startswith(("abreast: rank 1 raised", "abreast: rank 1 exited"))  # 3.14


def test_piped_data_still_goes_to_rank_0_alone(tmp_path):
    source = """
        import os, sys
        print([input(), sys.stdin.read()] if os.environ["RANK"] == "0" else [sys.stdin.read()])
    """
    done = piped(tmp_path, source, "a\nb\n")
    assert sorted(done.stdout.splitlines()) == ["['']", r"['a', 'b\n']"]
