"""Context parallelism beyond the head count, held to transformers in one process."""

import functools

import pytest

from support.models import tiny_model
from support.oracle import reference_steps
from support.training import assert_same, random_examples, run_of, run_steps

# The first layer attends to whole documents, and the others through a window.
WINDOWS = dict(num_key_value_heads=1, use_sliding_window=True, sliding_window=11, max_window_layers=1)
MODELS = {
    "3 heads": ("qwen2", dict(WINDOWS, num_attention_heads=3)),
    "9 heads": ("qwen2", dict(WINDOWS, num_attention_heads=9)),
    "8 heads": ("qwen3", {}),
    "learned positions": ("gpt2", dict(n_head=5)),
}
# Causal rows, then documents with prefixes. Their lengths are random, from 16 to 32.
EXAMPLES = random_examples(3) + random_examples(5, seed=1, masks=True)
BOTH = "--hierarchical-context-parallel-sizes"


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    @functools.cache
    def folder_and_result(name):
        folder, (family, changes) = tmp_path_factory.mktemp("model"), MODELS[name]
        return folder, reference_steps(tiny_model(family, folder, **changes), EXAMPLES)

    return folder_and_result


@pytest.mark.parametrize(
    ("model", "flags", "ring"),
    [
        ("9 heads", "--cp 2 --micro-batch-size 1", 2),
        ("8 heads", f"--cp 4 {BOTH} 2 2", 2),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("3 heads", "--cp 2", 2),
                ("3 heads", "--cp 4 --micro-batch-size 1", 4),
                ("3 heads", "--cp 8", 8),
                ("9 heads", "--cp 4", 4),
                ("9 heads", "--cp 8 --micro-batch-size 4", 8),
                ("9 heads", "--cp 6 --cp-comm-type a2a+p2p", 2),
                ("3 heads", "--cp 2 --tp 3 --sequence-parallel --recompute-granularity selective", 2),
                ("9 heads", "--cp 2 --tp 3 --zero-stage 3", 2),
                ("3 heads", "--cp 4 --pp 2 --zero-stage 3 --micro-batch-size 2 --checkpoint-activations", 4),
                ("9 heads", "--cp 8 --zero-stage 3", 8),
                ("9 heads", "--cp 2 --pp 2 --dp 2 --pipeline-schedule zero-bubble --micro-batch-size 2", 2),
                ("8 heads", f"--cp 4 --tp 2 --sequence-parallel {BOTH} 2 2 --checkpoint-activations", 2),
                ("learned positions", "--cp 3 --checkpoint-activations --offload-activations --mlp-tiles 2", 3),
                ("3 heads", "--cp 2 --compile --checkpoint-activations", 2),
            ]
        ),
    ],
)
def test_any_head_count_under_every_mask(reference, model, flags, ring):
    folder, expected = reference(model)
    flags = f"--init-from {folder} {flags}"
    assert run_of(flags).layout.ring == ring
    assert_same(run_steps(flags, EXAMPLES, timeout=280), expected)
