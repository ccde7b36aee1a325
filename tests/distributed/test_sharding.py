import itertools
from dataclasses import replace

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megalm.config.model import ModelFlags, resolve_model
from megalm.distributed.layout import Layout
from megalm.distributed.pipeline.stages import balance_stages, stages_of
from megalm.distributed.sharding import TPRank, shards_of
from megalm.models.spec import balanced_layers, global_shapes, model_spec, parameter_count
from megalm.optim.buckets import buckets_of
from megalm.training.loader import balance_across_ranks

quick = settings(max_examples=60)


def config_of(seq_length=16, **flags):
    return resolve_model(ModelFlags(**flags), None, None, seq_length)


def test_published_parameter_counts():
    small = config_of(1024, num_layers=3, hidden_size=128, ffn_hidden_size=128, num_attention_heads=8, vocab_size=50257)
    assert parameter_count(small) == 6_862_976
    assert parameter_count(config_of(2048, num_layers=24, hidden_size=1024, vocab_size=50257)) == 355_871_744
    llama = dict(num_layers=32, hidden_size=4096, ffn_hidden_size=14336, num_attention_heads=32, num_query_groups=8)
    assert parameter_count(config_of(arch="llama", vocab_size=128256, **llama)) == 8_030_261_248


@quick
@given(
    st.sampled_from(["gpt2", "llama", "qwen2", "qwen3"]),
    *(st.sampled_from([1, 2, 4]) for _ in range(2)),
    *(st.integers(1, 3) for _ in range(2)),
    st.integers(1, 300),
    st.integers(1, 20),
    st.booleans(),
)
def test_owned_pieces_cover_every_tensor_once(arch, tp, groups, pp, cuts, vocab, ffn, untied):
    sizes = dict(num_layers=3, hidden_size=8, num_attention_heads=4, num_query_groups=groups, ffn_hidden_size=ffn)
    config = config_of(arch=arch, vocab_size=vocab, untie_embeddings_and_output_weights=untied, **sizes)
    counts = {name: torch.zeros(shape) for name, shape in global_shapes(config).items()}
    for tp_rank, pp_rank in itertools.product(range(tp), range(pp)):
        stages = stages_of(balanced_layers(config, 16, pp), pp, pp_rank).values()
        for spec in model_spec(config).parameters(TPRank(tp_rank, tp), stages).values():
            for stretch in torch.arange(spec.numel).tensor_split(min(cuts, spec.numel)):
                for piece in shards_of("weight", spec, int(stretch[0]), stretch, tp_rank, True):
                    place = tuple(
                        slice(at, at + n) for at, n in zip(piece.global_offset, piece.view.shape, strict=True)
                    )
                    counts[piece.name][place] += piece.owned
    assert all((count == 1).all() for count in counts.values())


@quick
@given(st.integers(1, 9), st.integers(1, 4), st.integers(2, 200_000))
def test_stages_hold_each_layer_once_and_no_other_split_is_faster(layers, stages, vocab):
    stages, config = min(stages, layers), config_of(num_layers=layers, hidden_size=512, vocab_size=vocab)
    counts = balanced_layers(config, 16, stages)
    assert [n for stage in stages_of(counts, 1, 0).values() for n in stage.layers] == list(range(layers))
    splits = (c for c in itertools.product(range(layers + 1), repeat=stages) if sum(c) == layers and 0 not in c[:-1])

    def slowest(split):
        costs = [count * (72 * 512**2 + 6 * 16 * 512) for count in split]
        costs[0] += 100 * 512
        costs[-1] += 6 * 512 * vocab
        return max(costs)

    assert slowest(counts) == min(map(slowest, splits))


def test_stages_with_costly_layers_get_fewer():
    assert balance_stages([1, 1, 1, 1, 1, 1, 6, 6], embedding=0, head=0, stages=3) == (6, 1, 1)
    assert balance_stages([6, 1, 1, 1, 1, 1, 1], embedding=0, head=6, stages=3) == (1, 6, 0)


def test_buckets_do_not_overlap_and_a_tied_matrix_is_cut_alike_on_both_stages():
    config = replace(config_of(arch="llama", num_layers=4, hidden_size=512, vocab_size=999), tied=True)
    tied = []
    for rank in (0, 1):
        specs = model_spec(config).parameters(TPRank(), stages_of((3, 1), 2, rank).values())
        buckets = buckets_of(specs, Layout(dp=3))
        assert sorted(name for bucket in buckets for name in bucket.starts) == sorted(specs)
        for bucket in buckets:
            ends = [start + specs[name].numel for name, start in bucket.starts.items()]
            assert all(
                end <= start for end, start in zip(ends, [*bucket.starts.values(), bucket.size][1:], strict=True)
            )
            assert bucket.size % 3 == 0
            assert {specs[name].param.optimizer_group for name in bucket.starts} == {bucket.optimizer_group}
            tied += [(bucket.size, len(bucket.starts)) for name in bucket.starts if specs[name].tied]
    assert tied[0] == tied[1] and tied[0][1] == 1


def test_tp_ranks_are_neighbours_and_replicas_span_cp_and_dp():
    layout = Layout(tp=2, cp=2, dp=2, pp=2)
    assert layout.groups("tp")[:2] == [(0, 1), (2, 3)]
    assert layout.groups("cp", "dp")[0] == (0, 2, 4, 6)
    assert layout.groups("pp")[3] == (3, 11)


@quick
@given(st.lists(st.integers(0, 1000), max_size=40), st.integers(1, 6))
def test_dealing_loses_nothing_and_evens_the_load(costs, replicas):
    hands = balance_across_ranks(costs, replicas)
    assert sorted(itertools.chain(*hands)) == list(range(len(costs)))
    assert max(map(len, hands)) == -(-len(costs) // replicas)
    loads = [sum(costs[example] for example in hand) for hand in hands]
    assert max(loads) - min(loads) <= max(costs, default=0)


def test_dealing_parts_heavy_rows_and_leaves_equal_ones_where_they_were_read():
    assert balance_across_ranks([9, 1, 9, 1], 2) == [[0, 1], [2, 3]]
    assert balance_across_ranks([5] * 6, 3) == [[0, 3], [1, 4], [2, 5]]
