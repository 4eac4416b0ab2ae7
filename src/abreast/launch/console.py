"""The supervisor's screen and keyboard, which the ranks' output, the bar and prompts share."""

from __future__ import annotations

import math
import os
import select
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, TextIO

from abreast.launch.bar import ERASE, TerminalBar, find_bar, in_notebook, is_terminal
from abreast.launch.link import Answer

# A rank that asks again this soon keeps the keyboard. It cannot keep it until `continue`, since
# `next` may take it into a collective, where it waits for a rank that waits for the keyboard.
_SECONDS_KEPT = 1.0


class _Question(NamedTuple):
    prompt: str
    reply: Callable[[Answer], None]


class Console:
    """Ranks that want a line of input get it in turn, each under its own prompt."""

    def __init__(self) -> None:
        self.bar = find_bar()
        self._screen = sys.stderr if is_terminal(sys.stderr) else sys.stdout
        self._questions: dict[int, _Question] = {}
        self._turn: int | None = None
        self._kept_until = -math.inf
        self._prompt: str | None = None
        """The one on the screen."""
        self._typed = bytearray()
        self._drawing: object = None
        """The writer that has a bar of its own on the last line, as tqdm does."""

    @contextmanager
    def writing(self, writer: object, target: TextIO, ends_line: bool) -> Iterator[None]:
        """Keep the bar and the prompt out of the way of what the block writes to `target`."""
        if target is not self._screen and not is_terminal(target):
            yield
            return
        self._withdraw_prompt()
        self._make_way()
        if self._drawing not in (None, writer) and isinstance(self.bar, TerminalBar):
            self._print(ERASE)
        self._drawing = None if ends_line else writer
        yield
        if ends_line and not self._questions:
            self._come_back()

    def ask(self, rank: int, prompt: str, reply: Callable[[Answer], None]) -> None:
        self._questions[rank] = _Question(prompt, reply)

    def forget(self, rank: int) -> None:
        """Drop the question of a rank that has ended."""
        self._questions.pop(rank, None)
        if rank == self._turn:
            self._withdraw_prompt()
            self._kept_until = -math.inf

    @property
    def is_asked(self) -> bool:
        return bool(self._questions)

    def serve(self) -> None:
        """Show the prompt whose turn it is, and pass on its answer if that is there."""
        if self._turn not in self._questions:
            if not self._questions or time.monotonic() < self._kept_until:
                return
            self._turn = min(self._questions)
        assert self._turn is not None
        prompt = f"[rank {self._turn}] {self._questions[self._turn].prompt}"
        answer = _ask_the_notebook(prompt) if in_notebook() else self._ask_the_keyboard(prompt)
        if answer is not None:
            goes_on = answer.line is None or answer.line.strip() in ("c", "cont", "continue")
            self._kept_until = time.monotonic() + (0 if goes_on else _SECONDS_KEPT)
            self._questions.pop(self._turn).reply(answer)

    def refuse(self) -> None:
        """Answer every question with the end of input, which makes a debugger quit."""
        self._withdraw_prompt()
        while self._questions:
            self._questions.popitem()[1].reply(Answer(None))

    def close(self) -> None:
        self._withdraw_prompt()
        self._come_back()
        if self.bar is not None:
            self.bar.close()

    def _ask_the_keyboard(self, prompt: str) -> Answer | None:
        if self._prompt is None:
            self._make_way()
            self._prompt = prompt
            self._print(prompt)
        answer = self._read_line()
        if answer is not None:
            is_echoed = answer.line is not None and os.isatty(0) and is_terminal(self._screen)
            self._print("" if is_echoed else f"{answer.line or ''}\n")
            self._prompt = None
            self._come_back()
        return answer

    def _read_line(self) -> Answer | None:
        """Return None until the line is whole. What follows it is left for rank 0 to read."""
        try:
            while not self._typed.endswith(b"\n"):
                if not select.select([0], [], [], 0)[0]:
                    return None
                if not (byte := os.read(0, 1)):
                    break
                self._typed += byte
        except OSError:  # There is no standard input, or it is not for reading, as under nohup.
            pass
        typed, self._typed = self._typed, bytearray()
        if not typed:
            return Answer(None, is_unattended=not os.isatty(0))
        return Answer(typed.decode(errors="replace").rstrip("\r\n"))

    def _withdraw_prompt(self) -> None:
        if self._prompt is not None:
            self._prompt = None
            self._print(ERASE if isinstance(self.bar, TerminalBar) else "\n")

    def _make_way(self) -> None:
        if isinstance(self.bar, TerminalBar):
            self.bar.make_way()

    def _come_back(self) -> None:
        if isinstance(self.bar, TerminalBar):
            self.bar.come_back()

    def _print(self, text: str) -> None:
        with suppress(OSError):
            print(text, end="", file=self._screen, flush=True)


def _ask_the_notebook(prompt: str) -> Answer:
    try:
        return Answer(input(prompt))
    except EOFError:
        return Answer(None)
    except NotImplementedError:  # Nobody sits at this front end, as under nbclient.
        return Answer(None, is_unattended=True)
