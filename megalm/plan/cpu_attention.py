"""The scratch memory of a CPU's blocked attention. Its limits repeat those in `megalm_kernels`, which needs torch."""

from megalm.models.blocks import AttentionSpec
from megalm.plan.candidate import Candidate

BLOCKS, DROPOUT_BLOCK = (64, 96, 128, 192), 96
DIAGONAL_WORK, LEAST_WORK = 4e6, 25e6
BATCH_SCORES = 2**21
LONGEST = 4096


def scratch_bytes(candidate: Candidate, attention: AttentionSpec) -> float:
    """What the kernel's backward pass adds to the peak that `AttentionSpec.activations` gives."""
    problem, layout = candidate.problem, candidate.layout
    if problem.machine.gpu:
        return 0.0
    heads = attention.heads / (layout.tp * layout.ulysses)
    kv_heads = max(attention.kv_heads / (layout.tp * layout.ulysses), 1)
    rows, length = candidate.micro_batch_size, problem.example.tokens / layout.ring
    window = (attention.window or problem.example.tokens) / layout.ring
    work = rows * heads * (attention.head_size + 16)  # For each pair of a query and a key.
    faster = problem.machine.itemsize == 4 and length <= LONGEST and work * length**2 / 2 >= LEAST_WORK
    if not (faster or attention.dropout or window < length):
        return 0.0

    best_block = next((size for size in BLOCKS if work * size**2 >= DIAGONAL_WORK), BLOCKS[-1])
    block = DROPOUT_BLOCK if attention.dropout else best_block
    scores = heads * min(block, length) * min(length, block + window)
    rows_at_once = 1 if attention.dropout else min(rows, max(BATCH_SCORES // scores, 1))
    score_buffers = 3 if attention.dropout else 2  # The probabilities, their gradients and the dropout mask.
    copies = length * attention.head_size * (4 * heads + 5 * kv_heads)  # The operands and gradients, sorted by head.
    scratch = 4 * rows_at_once * (score_buffers * scores + copies)
    if layout.ring > 1:
        return scratch
    # Without a ring, that peak has the fused QKV gradient, which is made only after the scratch is freed.
    fused_gradient = problem.machine.itemsize * rows * length * attention.head_size * (heads + 2 * kv_heads)
    return max(scratch - fused_gradient, 0.0)
