"""Into how many chunks a matmul and its collective are cut. Needs no torch."""

from typing import NamedTuple

MOST_CHUNKS = 4  # With N chunks about 1/N of a collective is exposed, so more would gain less than they cost.
# The smallest chunk that repays its launches: its matmul's FLOPs, and the bytes of its hidden states.
# An H100 needs about 50 microseconds for either, which is about what the host needs to launch a chunk.
SMALLEST_ON_GPU = (2**35, 2**24)
SMALLEST_ON_CPU = (2**26, 2**19)


class Overlap(NamedTuple):
    """The rule for the number of chunks. All ranks of a TP group must have the same."""

    most: int
    least_flops: int
    least_bytes: int

    def chunks(self, tokens: int, hidden_size: int, width: int, itemsize: int) -> int:
        """The chunks for a matmul between [tokens, hidden_size] and [tokens, width], in either direction."""
        elements = tokens * hidden_size
        return min(self.most, 2 * elements * width // self.least_flops, elements * itemsize // self.least_bytes) or 1


def overlap_for(on_gpu: bool, chunks: int | None) -> Overlap:
    """The rule that always gives `chunks` or, if that is None, the device's own."""
    return Overlap(chunks, 1, 1) if chunks else Overlap(MOST_CHUNKS, *(SMALLEST_ON_GPU if on_gpu else SMALLEST_ON_CPU))
