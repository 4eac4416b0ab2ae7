"""In a rank: send `input()` to the supervisor, so that a debugger works on any rank."""

from __future__ import annotations

import builtins
import sys
import traceback
from types import FrameType

from abreast.errors import call_site
from abreast.launch import link
from abreast.launch.bar import is_terminal


def forward_input(rank: str) -> None:
    """Replace `input`, as a Jupyter kernel does. It is where pdb and its like read commands."""
    plain = builtins.input

    def forwarded(prompt: object = "", /) -> str:
        caller = sys._getframe(1)
        # Data that is piped in stays rank 0's, and a loader's worker has no link.
        is_for_a_person = _is_in_debugger(caller) or is_terminal(sys.stdin)
        if not is_for_a_person or not link.is_supervised() or sys.stdin is not sys.__stdin__:
            return plain(prompt)
        sys.stdout.flush()
        answer = link.ask(str(prompt))
        if answer.line is not None:
            return answer.line
        if not answer.is_unattended or caller.f_code.co_name != "cmdloop":
            raise EOFError("EOF when reading a line")
        # pdb would quit, and a job in a queue would be lost to a forgotten breakpoint.
        print(
            f"abreast: rank {rank} stopped in the debugger at {call_site()}, but has no input. "
            "It goes on, and passes over `breakpoint()` from now on.",
            file=sys.stderr,
        )
        sys.breakpointhook = lambda *args, **kwargs: None
        return "continue"

    builtins.input = forwarded


def _is_in_debugger(innermost: FrameType) -> bool:
    frames = traceback.walk_stack(innermost)
    return any(frame.f_globals.get("__name__") in ("bdb", "pdb") for frame, _ in frames)
