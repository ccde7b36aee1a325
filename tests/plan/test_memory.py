"""The memory model against the tensors that real ranks hold."""

from dataclasses import replace

import pytest

from benchmarks.plan_probe import peak_bytes, run_of
from megalm.plan import cpu_attention
from megalm.plan.candidate import Candidate, Problem
from megalm.plan.machine import find_gpu, machine_of
from megalm.plan.memory import peak_memory
from megalm_kernels.attention import blocked, cpu
from support.ranks import run_ranks

SIZES = "--num-layers 4 --hidden-size 128 --num-attention-heads 8 --vocab-size 1000 --seq-length 128 "
LLAMA = f"{SIZES} --arch llama --num-query-groups 4 --global-batch-size 8 --micro-batch-size 2 "
GPT2 = f"{SIZES} --attention-dropout 0 --global-batch-size 8 --micro-batch-size 2 "
SPARSE = LLAMA + "--num-experts 8 --moe-ffn-hidden-size 160 "
QUICK = [
    LLAMA + "--tp 2 --sequence-parallel",
    LLAMA + "--pp 2 --pipeline-schedule zero-bubble",
    GPT2 + "--dp 2 --checkpoint-activations",
]
OTHERS = [
    LLAMA,
    LLAMA + "--tp 2",
    LLAMA + "--pp 2",
    LLAMA + "--pp 4 --micro-batch-size 1",
    LLAMA + "--pp 2 --pipeline-schedule interleaved",
    LLAMA + "--pp 2 --pipeline-schedule zero-bubble --checkpoint-activations",
    LLAMA + "--cp 2",
    LLAMA + "--cp 3 --checkpoint-activations --mlp-tiles 8 --seq-length 768 --vocab-size 64",
    LLAMA + "--cp 4 --cp-comm-type a2a+p2p --checkpoint-activations --mlp-tiles 8 --seq-length 512 --vocab-size 64",
    LLAMA + "--cp 4 --cp-comm-type a2a+p2p --checkpoint-activations --mlp-tiles 8 --seq-length 1024 --vocab-size 64",
    LLAMA + "--checkpoint-activations --mlp-tiles 8 --seq-length 1024 --vocab-size 64 --global-batch-size 2",
    LLAMA + "--checkpoint-activations --seq-length 1024 --vocab-size 64 --global-batch-size 2 --sliding-window 256",
    LLAMA + "--tp 2 --seq-length 1024 --vocab-size 64 --global-batch-size 2",
    GPT2 + "--attention-dropout 0.1 --checkpoint-activations --seq-length 512 --vocab-size 64 --global-batch-size 2",
    LLAMA + "--tp 2 --cp 2 --sequence-parallel --num-query-groups 1",
    LLAMA + "--dp 2 --zero-stage 0",
    LLAMA + "--dp 2 --zero-stage 1",
    LLAMA + "--dp 2 --zero-stage 1 --deepspeed",
    LLAMA + "--dp 2 --zero-stage 2",
    LLAMA + "--dp 2 --zero-stage 3",
    LLAMA + "--dp 2 --zero-stage 2 --hidden-size 384 --seq-length 32",
    LLAMA + "--dp 4 --zero-stage 3 --hidden-size 384 --seq-length 32",
    LLAMA + "--dp 2 --zero-stage 3 --hidden-size 256 --seq-length 16 --vocab-size 4096",
    LLAMA + "--dp 2 --zero-stage 2 --hidden-size 256 --seq-length 16 --bf16",
    LLAMA + "--dp 4 --zero-group-size 2 --hidden-size 256 --seq-length 16 --optimizer muon",
    LLAMA + "--dp 4 --zero-group-size 2 --hidden-size 256 --seq-length 16 --zero-stage 2",
    LLAMA + "--dp 4 --zero-group-size 2 --hidden-size 256 --seq-length 16 --zero-stage 3",
    LLAMA + "--recompute-granularity selective",
    LLAMA + "--checkpoint-activations",
    LLAMA + "--checkpoint-activations --mlp-tiles 4",
    LLAMA + "--tp 4 --sequence-parallel --checkpoint-activations --seq-length 512 --vocab-size 64",
    LLAMA + "--tp 2 --bf16 --global-batch-size 2",
    LLAMA + "--optimizer muon",
    LLAMA + "--optimizer muon --seq-length 16 --num-experts 8 --ep 2 --dp 4",
    LLAMA + "--optimizer muon --hidden-size 256 --seq-length 16",
    LLAMA + "--optimizer muon --hidden-size 256 --seq-length 16 --tp 2 --dp 2",
    LLAMA + "--optimizer muon --hidden-size 256 --seq-length 16 --dp 4 --zero-stage 0",
    LLAMA + "--optimizer muon --hidden-size 256 --seq-length 16 --dp 2 --zero-stage 3",
    LLAMA + "--arch qwen3 --vocab-size 16000",
    LLAMA + "--arch gemma3 --sliding-window 0",
    LLAMA + "--arch gemma3 --sliding-window 0 --recompute-granularity selective",
    LLAMA + "--arch olmo2 --recompute-granularity selective",
    LLAMA + "--arch olmo2 --tp 2 --sequence-parallel",
    LLAMA + "--lora-rank 8",
    LLAMA + "--lora-rank 8 --lora-targets q_proj v_proj --tp 2 --sequence-parallel --vocab-size 8000",
    LLAMA + "--lora-rank 8 --pp 2 --pipeline-schedule zero-bubble --optimizer muon",
    LLAMA + "--lora-rank 8 --dp 2 --zero-stage 3 --hidden-size 384 --seq-length 32",
    LLAMA + "--lora-rank 8 --dp 2 --zero-stage 2 --checkpoint-activations --hidden-size 256 --bf16 --seq-length 16",
    SPARSE + "--lora-rank 8 --ep 2",
    SPARSE,
    SPARSE + "--ep 4",
    SPARSE + "--tp 2 --dp 2 --ep 2 --sequence-parallel --moe-shared-expert-intermediate-size 128",
    SPARSE + "--tp 2 --ep 2 --moe-layer-freq 2 --checkpoint-activations",
    SPARSE + "--dp 2 --zero-stage 2",
    SPARSE + "--tp 2 --num-layers 2 --hidden-size 256 --moe-ffn-hidden-size 512 --seq-length 16",
    GPT2 + "--tp 2 --pp 2 --sequence-parallel",
    GPT2 + "--arch neox --recompute-granularity selective",
]


def predicted(run):
    settings, layout = run.settings, run.settings.layout
    cpu = replace(machine_of(find_gpu("A100"), 2 if settings.training.bf16 else 4, 8), gpu=False)
    problem = Problem(settings, frozenset(), run.config, run.seq_length, cpu)
    choices = (layout.pipeline_schedule, layout.pipeline_layers, settings.training.micro_batch_size, layout.zero_stage)
    return peak_memory(Candidate(problem, run.layout, *choices, settings.speed.recompute)).total


def measured(flags):
    run = run_of(flags.split())
    deepspeed = run.settings.layout.zero_stage > 1 or "--deepspeed" in flags
    if deepspeed:
        pytest.importorskip("deepspeed")
    return run_ranks(run.layout.world, peak_bytes, run, preload=("deepspeed",) * deepspeed)[0]


@pytest.mark.parametrize("flags", [*QUICK, *(pytest.param(flags, marks=pytest.mark.slow) for flags in OTHERS)])
def test_within_a_tenth_of_the_measured_peak(flags):
    assert predicted(run_of(flags.split())) == pytest.approx(measured(flags), rel=0.1)


def test_the_limits_of_blocked_attention_are_the_kernel_s():
    limits = {name: value for name, value in vars(cpu_attention).items() if name.isupper()}
    assert limits and limits.items() <= (vars(blocked) | vars(cpu)).items()
