"""The planner beside runs that others have published: `python -m benchmarks.plan_published`. Nothing is timed.

docs/planning.md gives the sources.
"""

from typing import NamedTuple

from megalm.cli.parser import parse
from megalm.cli.plan import given_values
from megalm.plan.candidate import Problem
from megalm.plan.config import PlanSettings
from megalm.plan.machine import GIB
from megalm.plan.problem import find_machine, find_model
from megalm.plan.search import Plan, every_candidate, plan_of


class Run(NamedTuple):
    name: str
    flags: str
    tokens_per_gpu: float | None = None  # In a second. None if it was not published, or was reached in fp8.


def _megatron(name: str, *numbers: int) -> Run:
    layers, hidden, heads, tp, pp, chunks, micro, batch, gpus, tflops = numbers
    flags = (
        f"--num-layers {layers} --hidden-size {hidden} --num-attention-heads {heads} --vocab-size 51200 "
        f"--seq-length 2048 --tp {tp} --pp {pp} --cp 1 --no-sequence-parallel --pipeline-chunks {chunks} "
        "--zero-stage 0 --no-tp-comm-overlap "
        f"--pipeline-schedule {'interleaved' if chunks > 1 else '1f1b'} --micro-batch-size {micro} --fp16 "
        f"--global-batch-size {batch} --checkpoint-activations --gpus {gpus} --device A100 "
        f"--pipeline-layers {f'{layers // (pp * chunks)} ' * pp * chunks}"
    )
    # Its FLOP/s count the recomputation, and attention without the causal saving.
    per_token = layers * (96 * hidden**2 + 16 * 2048 * hidden) + 6 * hidden * 51200
    return Run(f"Megatron-LM GPT {name}, {gpus} A100", flags, tflops * 1e12 / per_token)


def _llama(layers: int, hidden: int, ffn: int, groups: int, vocabulary: int, length: int) -> str:
    return (
        f"--arch llama --num-layers {layers} --hidden-size {hidden} --ffn-hidden-size {ffn} --seq-length {length} "
        f"--num-attention-heads {hidden // 128} --num-query-groups {groups} --vocab-size {vocabulary} "
    )


LLAMA_8B, LLAMA_70B = _llama(32, 4096, 14336, 8, 128256, 8192), _llama(80, 8192, 28672, 8, 128256, 8192)
LLAMA_405B = _llama(126, 16384, 53248, 8, 128256, 8192)
LLAMA2_13B, LLAMA2_70B = _llama(40, 5120, 13824, 40, 32000, 4096), _llama(80, 8192, 28672, 8, 32000, 4096)
ALONE, FULL = "--tp 1 --pp 1 --cp 1 ", "--checkpoint-activations "
SELECTIVE, NONE = "--recompute-granularity selective ", "--no-checkpoint-activations "


def _titan(name: str, flags: str, gpus: int, device: str, micro: int, batch: int, speed: float | None = None) -> Run:
    sizes = f"--zero-stage 3 --micro-batch-size {micro} --global-batch-size {batch} --gpus {gpus} --device {device}"
    return Run(f"torchtitan {name}, {gpus} {device}", ALONE + flags + sizes, speed)


THREE_D = LLAMA_405B + FULL + "--tp 8 --pp 8 --pipeline-schedule "
TABLES = [
    _megatron("1.7B", 24, 2304, 24, 1, 1, 1, 16, 512, 32, 137),
    _megatron("3.6B", 30, 3072, 32, 2, 1, 1, 16, 512, 64, 138),
    _megatron("7.5B", 36, 4096, 32, 4, 1, 1, 16, 512, 128, 142),
    _megatron("18B", 40, 6144, 48, 8, 1, 1, 8, 1024, 256, 135),
    _megatron("39B", 48, 8192, 64, 8, 2, 1, 4, 1536, 512, 138),
    _megatron("76B", 60, 10240, 80, 8, 4, 3, 2, 1792, 1024, 140),
    _megatron("145B", 80, 12288, 96, 8, 8, 2, 2, 2304, 1536, 148),
    _megatron("310B", 96, 16384, 128, 8, 16, 2, 1, 2160, 1920, 155),
    _megatron("530B", 105, 20480, 128, 8, 35, 3, 1, 2520, 2520, 163),
    _megatron("1T", 128, 25600, 160, 8, 64, 1, 1, 3072, 3072, 163),
    _titan("Llama 2 13B", LLAMA2_13B + NONE, 64, "A100", 2, 128, 2162),
    _titan("Llama 2 70B", LLAMA2_70B + FULL, 64, "A100", 2, 128, 353),
    _titan("Llama 3 8B", LLAMA_8B + SELECTIVE, 64, "A100", 1, 64, 2973),
    _titan("Llama 3 70B", LLAMA_70B + FULL, 64, "A100", 1, 64, 331),
    _titan("Llama 3.1 8B", LLAMA_8B + SELECTIVE, 8, "H100-96GB", 2, 16, 6667),
    _titan("Llama 3.1 8B", LLAMA_8B + SELECTIVE, 128, "H100-96GB", 2, 256, 6514),
    _titan("Llama 3.1 8B at 256K, fp8", LLAMA_8B + FULL + "--cp 8 --seq-length 262144 ", 8, "H100-96GB", 1, 1),
    _titan("Llama 3.1 70B, fp8", LLAMA_70B + FULL + "--tp 8 ", 256, "H100-96GB", 16, 512),
    _titan("Llama 3.1 405B, fp8", THREE_D + "1f1b ", 512, "H100-96GB", 1, 256),
]
PYTHIA = "--arch neox --num-layers 32 --hidden-size 4096 --num-attention-heads 32 --vocab-size 50432 --seq-length 562 "
RECIPES = [
    Run(
        "TL;DR SFT, Pythia 6.9B, 8 H100",
        PYTHIA + ALONE + NONE + "--zero-stage 2 --micro-batch-size 1 --global-batch-size 128 --gpus 8 --device H100",
    ),
    Run(
        "QuRater 1.3B, 8 H100",
        _llama(24, 2048, 5504, 16, 32000, 512)
        + (ALONE + NONE + "--zero-stage 2 --micro-batch-size 32 --global-batch-size 1024 --gpus 8 --device H100"),
    ),
    Run(
        "BigScience GPT-2, 8 V100",
        "--num-layers 3 --hidden-size 128 --ffn-hidden-size 128 --num-attention-heads 8 --vocab-size 50257 --fp16 "
        + (ALONE + NONE + "--zero-stage 2 --micro-batch-size 4 --global-batch-size 512 --gpus 8 --device V100"),
    ),
    Run(
        "BigScience prefix-LM 350M, 16 V100",
        "--num-layers 24 --hidden-size 1024 --num-attention-heads 16 --vocab-size 50257 --seq-length 2048 --fp16 "
        "--tp 4 --pp 1 --cp 1 --no-sequence-parallel --checkpoint-activations --deepspeed --zero-stage 1 "
        "--micro-batch-size 8 --global-batch-size 512 --gpus 16 --gpus-per-node 4 --device V100",
    ),
    Run(
        "ProLong 8B at 512K, 8 H100",
        LLAMA_8B + ALONE + FULL + "--seq-length 524288 --cp 8 --zero-stage 3 --logit-block-size 2048 "
        "--micro-batch-size 1 --global-batch-size 16 --gpus 8 --device H100",
    ),
]


def estimate(run: Run) -> Plan:
    """For the run's own layout, whether or not it fits."""
    words = run.flags.split()
    settings = parse(PlanSettings, words, "plan", "")
    (config, length, _), (machine, gpus) = find_model(settings), find_machine(settings.plan, settings.training)
    problem = Problem(settings, frozenset(given_values(words)), config, length, machine)
    (candidate,) = (each for each in every_candidate(problem, gpus) if not each.layout.hybrid and each.layout.ring == 1)
    return plan_of(candidate)


def tokens_per_gpu(plan: Plan) -> float:
    problem = plan.candidate.problem
    return (
        problem.settings.training.global_batch_size * problem.seq_length / plan.step_time / plan.candidate.layout.world
    )


def run() -> str:
    lines = [
        "| Run | Tensors, GiB | Room, GiB | Estimated tokens/s/GPU | Published | Error |",
        "|---" + "|--:" * 5 + "|",
    ]
    for each in (*TABLES, *RECIPES):
        plan, theirs = estimate(each), each.tokens_per_gpu
        ours, room = tokens_per_gpu(plan), plan.candidate.problem.machine.room
        speeds = f"{ours:,.0f} | {theirs:,.0f} | {ours / theirs - 1:+.0%}" if theirs else " | | "
        lines.append(f"| {each.name} | {plan.memory.total / GIB:.1f} | {room / GIB:.1f} | {speeds} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(run())
