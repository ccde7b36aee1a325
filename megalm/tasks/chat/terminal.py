"""The user's side of a chat, on rank 0: reads messages from a terminal or a pipe, and prints answers as they grow."""

import io
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import cast

from megalm.data.readers.streams import BOM, as_text
from megalm.errors import UserError
from megalm.tasks.generate.task import show

CLEAR, EXIT = "/clear", "/exit"
GREETING = f"{CLEAR} forgets the conversation, Ctrl-C stops an answer, and {EXIT} or Ctrl-D leaves."


class Terminal:
    """At a terminal, Ctrl-C stops an answer or discards a line. With piped input it ends the command, as usual."""

    def __init__(self) -> None:
        self.interactive = bool(sys.stdin) and sys.stdin.isatty()
        self.interrupted = False  # Whether Ctrl-C was pressed since the last message was read.
        self.line_number = 0
        self.shown = ""  # The printed part of the current answer.

    @contextmanager
    def opened(self) -> Iterator[None]:
        if not self.interactive:
            self.lines = as_text(cast(io.BufferedReader, sys.stdin.buffer), None) if sys.stdin else io.StringIO()
            yield
            return
        with suppress(ImportError):
            import readline  # noqa: F401  Gives `input` line editing and recall.
        cast(io.TextIOWrapper, sys.stdin).reconfigure(errors="surrogateescape")
        self.note(GREETING)
        # An exception in the middle of a decoding step would leave the other ranks waiting in a collective.
        previous = signal.signal(signal.SIGINT, lambda *_: setattr(self, "interrupted", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)

    def read(self) -> str | None:
        """The next message that is not blank, or None at the end. A line that ends with a backslash is continued."""
        lines: list[str] = []
        while True:
            try:
                line = self._line("... " if lines else ">>> ")
            except KeyboardInterrupt:
                if not self.interactive:
                    raise
                self.note(f"\n{EXIT} or Ctrl-D leaves.")
                lines = []
                continue
            if line is not None and line.endswith("\\"):
                lines.append(line[:-1])
                continue
            message = "\n".join(lines if line is None else [*lines, line])
            if message.strip():
                self.interrupted = False
                return None if message.strip() == EXIT else message
            if line is None:
                return None
            lines = []

    def _line(self, prompt: str) -> str | None:
        self.line_number += 1
        if not self.interactive:
            line = self.lines.readline()
            return line.removeprefix(BOM).removesuffix("\n") if line else None
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            return input(prompt)
        except EOFError:
            print()
            return None
        finally:
            signal.signal(signal.SIGINT, previous)

    def refuse(self, reason: str) -> None:
        """At a terminal the user can try again. A pipe's later messages may depend on this one, so the command ends."""
        if not self.interactive:
            raise UserError(f"the message at line {self.line_number} cannot be answered: {reason}.")
        self.note(f"The message cannot be answered: {reason}.")

    def stream(self, answer: str) -> None:
        """Prints what the answer has gained."""
        show(answer[len(self.shown) :], end="")
        self.shown = max(self.shown, answer, key=len)

    def finish(self, answer: str) -> None:
        self.stream(answer)
        show("\n" if self.interactive else "")
        self.shown = ""

    def note(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)
