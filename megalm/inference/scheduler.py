"""Continuous batching: the host's side of generation, which gives finished rows to the waiting prompts."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from megalm.inference.config import SamplingParams, rounded_span
from megalm.inference.decoder import Decoder, Rows, Shape

ENDED = -1  # In the table of sampled tokens, this follows the last token of a completion that a watcher ended.

# From a prompt, its completion so far, and how many of those tokens are new since the last call, to whether to end the
# completion. It is called when the host looks at the rows anyway. A replica's TP and PP ranks must get the same answer.
Watcher = Callable[[np.ndarray, np.ndarray, int], bool]


class Request(NamedTuple):
    group: int  # The samples of one prompt share this number, and follow one another.
    prompt: np.ndarray
    budget: int  # The most new tokens.
    seed: int
    output: int  # Its index in the table of sampled tokens, from 1.
    begun: tuple[int, ...] = ()  # The completion's tokens that are in that table already. They count in the budget.

    @property
    def text(self) -> np.ndarray:
        """The tokens that the next one follows."""
        return np.concatenate([self.prompt, self.begun]) if self.begun else self.prompt


class Pace(NamedTuple):
    """How closely the batch follows the sequences in it, which is a matter of speed alone."""

    check_interval: int  # Decoding steps between the host's looks at which rows have finished.
    refill_share: float  # The share of rows that must be idle for a prefill, which holds up all the other rows.
    fewest_rows: int | None  # The batch shrinks by powers of two, down to this size. None fits every step exactly.


# On a GPU a look drains the queue, a prefill is not captured, and each new shape is a new capture. Below 64 rows a
# step's time is that of reading the weights.
PACES = {"cpu": Pace(1, 1 / 8, None), "cuda": Pace(8, 1 / 4, 64)}


def capacity_for(requests: Sequence[Request], sampling: SamplingParams) -> Shape:
    """The KV cache that these requests need. A completion's last token is never an input."""
    longest = max(len(request.prompt) + request.budget - 1 for request in requests)
    return Shape(min(len(requests), sampling.batch_size or len(requests)), rounded_span(longest))


class Scheduler:
    """Runs requests in their order. A replica's TP and PP ranks sample the same tokens, and so decide alike."""

    def __init__(self, decoder: Decoder, requests: Sequence[Request], watcher: Watcher | None = None) -> None:
        self.decoder = decoder
        self.watcher = watcher
        self.prompts = {request.output: request.prompt for request in requests}
        self.capacity = decoder.capacity
        self.pace = PACES[decoder.state.device.type]
        self.waiting = deque(requests)
        self.state = np.zeros(self.decoder.state.shape, np.int64)  # The host's copy, as of its last look.
        self.rows = Rows(*self.state)
        self.held_group: int | None = None  # The group whose prompt is in the KV cache's spare row.

    def run(self) -> None:
        """Writes every request's tokens and log-probabilities into the decoder's `sampled`."""
        decoder, rows = self.decoder, self.rows
        while self.waiting or rows.budget.any():
            self._refill()
            steps = min(self.pace.check_interval, int((rows.budget - rows.length).max()))
            shape = self._shape(steps)
            self._compact(shape.rows)
            decoder.state.copy_(decoder.to_device(self.state))
            for _ in range(steps):
                decoder.step(shape)
            self.state[:] = decoder.state.cpu().numpy()
            if self.watcher and rows.budget.any():
                self._watch(self.watcher, steps)

    def _watch(self, watcher: Watcher, steps: int) -> None:
        """Shows the watcher each unfinished completion, and idles the rows of those that it ends."""
        decoder, running = self.decoder, np.flatnonzero(self.rows.budget)
        outputs, lengths = self.rows.output[running], self.rows.length[running]
        sampled = decoder.sampled[0, decoder.to_device(outputs), : lengths.max()].long().cpu().numpy()
        for row, output, length, tokens in zip(running, outputs.tolist(), lengths.tolist(), sampled, strict=True):
            if watcher(self.prompts[output], tokens[:length], steps):
                decoder.sampled[0, output, length].fill_(ENDED)
                self.state[1:, row] = 0

    def _refill(self) -> None:
        """Prefill leaves out a prompt's last token. The next decoding step takes it, and samples the first new one."""
        idle = np.flatnonzero(self.rows.budget == 0)
        if not self.waiting or len(idle) < self.pace.refill_share * self.capacity.rows:
            return
        rows = idle[: len(self.waiting)]
        requests = [self.waiting.popleft() for _ in rows]
        for row, request in zip(rows, requests, strict=True):
            text, length = request.text, len(request.begun)
            self.state[:, row] = (text[-1], len(text) - 1, length, request.budget, request.seed, request.output)
        self._prefill(dict(zip(rows.tolist(), requests, strict=True)))

    def _prefill(self, requests: dict[int, Request]) -> None:
        """Prefills each prompt into one row, and copies its keys and values to the rows of its other samples.

        If some of its samples must still wait, the spare row gets a copy too. A row of the batch could not serve them
        later: decoding overwrites a sliding window's slots, and an idle row's first slot.
        """
        decoder, spare = self.decoder, self.capacity.rows
        texts: dict[int, np.ndarray] = {}
        copies: list[tuple[int, int]] = []
        for group, members in groupby(requests, lambda row: requests[row].group):
            rows = list(members)
            source = spare if group == self.held_group else rows.pop(0)
            if source != spare:
                texts[source] = requests[source].text[:-1]
                if self.waiting and self.waiting[0].group == group:
                    self.held_group = group
                    rows.append(spare)
            copies += [(source, row) for row in rows]
        if texts:
            decoder.prefill(list(texts.values()), np.array(list(texts)))
        if copies:
            sources, targets = decoder.to_device(np.array(copies, np.int64)).unbind(1)
            decoder.cache.fan_out(sources, targets, max(len(request.prompt) - 1 for request in requests.values()))

    def _shape(self, steps: int) -> Shape:
        """The shape of the next `steps` steps. The batch shrinks only once no prompt is waiting."""
        needed = self.capacity.rows if self.waiting else int(np.count_nonzero(self.rows.budget))
        if self.pace.fewest_rows is None:
            return Shape(needed, min(self.capacity.span, rounded_span(int(self.rows.position.max()) + steps)))
        rows = max(self.pace.fewest_rows, 1 << (needed - 1).bit_length())
        return Shape(min(self.capacity.rows, rows), self.capacity.span)

    def _compact(self, size: int) -> None:
        """Moves the sequences beyond the first `size` rows into idle rows."""
        idle = np.flatnonzero(self.rows.budget[:size] == 0)
        beyond = np.flatnonzero(self.rows.budget[size:]) + size
        for source, target in zip(beyond.tolist(), idle.tolist(), strict=False):
            self.decoder.cache.move(source, target, int(self.rows.position[source]))
            self.state[:, target] = self.state[:, source]
            self.state[:, source] = 0
