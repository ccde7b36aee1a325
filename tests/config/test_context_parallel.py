import pytest

from megalm.errors import UserError
from support.training import run_of


def run_with(heads, kv_heads, flags):
    model = (
        f"--arch llama --num-layers 2 --hidden-size 576 --kv-channels 8 --vocab-size 64 --num-attention-heads {heads}"
    )
    return run_of(f"{model} --num-query-groups {kv_heads} {flags}")


@pytest.mark.parametrize(
    ("heads", "kv_heads", "flags", "strategy"),
    [
        (8, 2, "--cp 8", "Ulysses"),
        (32, 8, "--cp 8 --seq-length 524288", "Ulysses"),
        (9, 3, "--cp 2", "ring attention"),
        (9, 3, "--cp 12", "Ulysses 3 x ring attention 4"),
        (8, 2, "--cp 8 --seq-length 65536", "ring attention"),
        (8, 2, "--cp 16 --seq-length 131072", "Ulysses 2 x ring attention 8"),
        (8, 2, "--cp 8 --seq-length 65536 --hidden-dropout 0.1", "Ulysses"),
        (32, 8, "--cp 32 --seq-length 1048576", "Ulysses 8 x ring attention 4"),
        (32, 8, "--tp 8 --cp 8", "ring attention"),
        (32, 4, "--tp 8 --cp 2 --seq-length 65536", "ring attention"),
        (8, 8, "--cp 4 --cp-comm-type p2p", "ring attention"),
        (8, 2, "--cp 8 --seq-length 65536 --cp-comm-type a2a", "Ulysses"),
        (8, 8, "--cp 8 --cp-comm-type a2a+p2p", "Ulysses 4 x ring attention 2"),
        (
            8,
            8,
            "--cp 8 --cp-comm-type a2a+p2p --hierarchical-context-parallel-sizes 2 4",
            "Ulysses 2 x ring attention 4",
        ),
    ],
)
def test_the_strategy_follows_the_heads_the_length_and_the_flags(heads, kv_heads, flags, strategy):
    run = run_with(heads, kv_heads, flags)
    assert run.layout.cp_strategy == strategy and not run.notices


@pytest.mark.parametrize(
    ("flags", "notice", "ring"),
    [
        ("--cp-comm-type a2a+p2p", "--cp-comm-type does nothing", 1),
        ("--hierarchical-context-parallel-sizes 2 2", "does nothing at --cp 1", 1),
        ("--cp 4 --cp-comm-type p2p --hierarchical-context-parallel-sizes 2 2", "does nothing without", 4),
        ("--cp 4 --cp-comm-type a2a p2p", "all layers use the first", 1),
        ("--cp 4 --cp-comm-type allgather", "runs as p2p", 4),
    ],
)
def test_what_has_no_effect_gets_a_notice(flags, notice, ring):
    run = run_with(8, 8, flags)
    assert run.layout.ring == ring and [notice in each for each in run.notices] == [True]


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--cp 2 --cp-comm-type a2a", "Use --cp-comm-type p2p"),
        ("--cp 6 --hierarchical-context-parallel-sizes 2 3", "Use `1 6` or `3 2`"),
        ("--cp 6 --hierarchical-context-parallel-sizes 3", "Use `1 6` or `3 2`"),
    ],
)
def test_a_strategy_that_the_heads_do_not_allow_is_refused(flags, remedy):
    with pytest.raises(UserError, match=remedy):
        run_with(9, 3, flags)
