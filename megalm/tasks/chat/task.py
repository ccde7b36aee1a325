"""`megalm chat` on each rank. Rank 0 holds the conversation and sends each prompt to the others."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from megalm.config.settings import Settings
from megalm.data.readers.streams import is_unicode
from megalm.data.rows.encode import MalformedRow
from megalm.distributed.collectives import all_reduce
from megalm.distributed.host import wait_for_rank_zero
from megalm.distributed.mesh import Mesh
from megalm.errors import UserError
from megalm.inference.generate import generate
from megalm.inference.stop_strings import StopStrings
from megalm.tasks.chat.data import Chat, History
from megalm.tasks.chat.terminal import CLEAR, Terminal
from megalm.tasks.generate.task import load_for_inference
from megalm.training.run import Run


class Session:
    """Rank 0's side of the chat."""

    def __init__(self, run: Run[Settings, Chat]) -> None:
        self.chat = run.data
        self.terminal = Terminal()
        self.history = History(run.data, run.config)
        self.stops = StopStrings(run.data.stop_strings, run.data.tokenizer, run.data.sampling.stop_tokens)
        self.message: str | None = None  # The last one that could be answered.

    def next_prompt(self) -> list[int] | None:
        """Reads messages until one can be answered, and returns its prompt. None ends the chat."""
        while (message := self.terminal.read()) is not None:
            if message.strip() == CLEAR:
                self.history.turns.clear()
                continue
            try:
                if not is_unicode(message):
                    raise MalformedRow("it has bytes that are not valid UTF-8")
                prompt, dropped = self.history.prompt(message)
            except MalformedRow as error:
                self.terminal.refuse(str(error))
                continue
            if dropped:
                turns = f"{dropped} oldest turns" if dropped > 1 else "oldest turn"
                self.terminal.note(f"note: dropped the {turns}, to stay within {self.chat.context:,} tokens.")
            self.message = message
            return prompt
        if self.message is None and not self.terminal.interactive:
            raise UserError("standard input holds no message. Run the command in a terminal, or pipe in some lines.")
        return None

    def watch(self, prompt: np.ndarray, tokens: np.ndarray, new: int) -> bool:
        self.terminal.stream(self.stops.settled(prompt, tokens))
        return self.terminal.interrupted or self.stops.reached(prompt, tokens, new)

    def finish(self, prompt: np.ndarray, tokens: np.ndarray) -> None:
        tokens, answer, string = self.stops.cut(prompt, tokens)
        self.terminal.finish(answer)
        if not (string or tokens[-1] in self.stops.stop_tokens or self.terminal.interrupted):
            limit = "--max-new-tokens" if len(tokens) == self.chat.sampling.max_new_tokens else "the context's end"
            self.terminal.note(f"note: the answer was cut off after {len(tokens):,} tokens, by {limit}.")
        assert self.message is not None
        self.history.add(self.message, answer)


def main(device: torch.device, run: Run[Settings, Chat]) -> None:
    model, chat = load_for_inference(run, device), run.data
    mesh = model.mesh
    session = Session(run) if mesh.world.rank == 0 else None
    watcher = partial(_watch, session, mesh)
    with session.terminal.opened() if session else nullcontext():
        number = 0
        while tokens := wait_for_rank_zero(mesh.host, lambda: session and session.next_prompt()):
            budget = min(chat.sampling.max_new_tokens, chat.context - len(tokens))
            prompts = [np.array(tokens)] if mesh.dp.rank == 0 else []
            sampling = replace(chat.sampling, max_new_tokens=budget)
            completions = generate(model, prompts, [number] * len(prompts), sampling, watcher)
            if session:
                session.finish(prompts[0], completions[0].tokens)
            number += 1


def _watch(session: Session | None, mesh: Mesh, prompt: np.ndarray, tokens: np.ndarray, new: int) -> bool:
    """Only rank 0 sees Ctrl-C, so it decides for its whole replica."""
    stop = bool(session and session.watch(prompt, tokens, new))
    if mesh.tp.size * mesh.pp.size == 1:
        return stop
    votes = all_reduce(torch.tensor([float(stop)], device=mesh.device), mesh.tp).wait()
    return bool(all_reduce(votes, mesh.pp).wait().item())
