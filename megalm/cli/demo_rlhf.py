"""`megalm demo-rlhf`: SFT, a reward model and PPO, through the commands that a user would type."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megalm.cli.arguments import parse
from megalm.cli.demo import run_shown, unused_folder
from megalm.cli.demo_rlhf_data import make_rows, true_score
from megalm.config.flags import flag
from megalm.outputs import atomic_write

ABOUT = "Teaches a small model to stay on topic, from preferences alone: SFT, a reward model, then PPO."
FRESH = "--arch llama --num-layers 2 --hidden-size 64 --num-attention-heads 4 --init-method-std 0.1 --seq-length 64"
VOCABULARY, NEW_TOKENS = 400, 8
# Each stage's flags: for the small model from scratch, and for a pretrained one.
STAGES = {
    "sft": (
        "--train-iters 300 --global-batch-size 32 --lr 3e-3 --lr-warmup-iters 10 --log-interval 50",
        "--train-iters 30 --global-batch-size 16 --lr 1e-4 --lr-warmup-iters 3 --log-interval 10 --seq-length 64",
    ),
    "reward": (
        "--train-iters 240 --global-batch-size 32 --lr 2e-3 --lr-warmup-iters 10 --log-interval 40",
        "--train-iters 40 --global-batch-size 16 --lr 1e-4 --lr-warmup-iters 5 --log-interval 10",
    ),
    "ppo": (
        "--train-iters 40 --global-batch-size 64 --lr 5e-4 --eval-interval 10 --kl-coef 0.3 --missing-eos-penalty -5",
        "--train-iters 12 --global-batch-size 32 --lr 2e-5 --eval-interval 6 --ppo-epochs 2 --missing-eos-penalty -5",
    ),
}
SAMPLING = f"--max-new-tokens {NEW_TOKENS} --temperature 1"


@dataclass(frozen=True)
class DemoFlags:
    """Demo."""

    output: str = flag("runs/demo-rlhf", "folder for everything that the demo writes; numbered if it is in use")
    seed: int = flag(1234, "for the data and for every stage", least=0)
    init_from: str | None = flag(None, "a small pretrained model, such as EleutherAI/pythia-70m (default: a fresh one)")
    cpu: bool = flag(False, "use the CPU even if there is a GPU")


def main(words: Sequence[str]) -> int:
    flags = parse(DemoFlags, words, "demo-rlhf", ABOUT)
    folder = unused_folder(Path(flags.output))
    for name, rows in make_rows(flags.seed).items():
        with atomic_write(folder / f"{name}.jsonl") as aside:
            aside.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="ascii")
    print(f"Wrote the data to {folder}. Of two answers, the one with more of its words on the topic is preferred.")
    for command in commands(folder, flags):
        if status := run_shown(command):
            return status
    print("\nThe true rule on held-out prompts, as the share of an answer's words that are on the topic:")
    for stage, title in (("sft", "before PPO"), ("ppo", "after PPO")):
        pairs = samples_of(folder, stage)
        print(f"  {title:10} {statistics.mean(true_score(*pair) for pair in pairs):.3f}, as in {''.join(pairs[0])!a}")
    print(f"The policy is in {folder / 'ppo'}, and its score and KL are plotted in {folder / 'ppo.png'}.")
    return 0


def commands(folder: Path, flags: DemoFlags) -> list[list[str]]:
    def at(name: str) -> str:
        return str(folder / name)

    common = ["--seed", str(flags.seed), *["--cpu"] * flags.cpu]

    def stage(name: str, data: str, *more: str) -> list[str]:
        sizes, outputs = STAGES[name][bool(flags.init_from)].split(), ["--metrics-file", at(f"{name}-metrics.jsonl")]
        return [name, *more, "--train-data", at(f"{data}.jsonl"), *sizes, "--save", at(name), *outputs, *common]

    def sample(name: str) -> list[str]:
        files = ["--input", at("held-out.jsonl"), "--output", at(f"{name}-samples.jsonl")]
        return ["generate", "--init-from", at(name), *files, *SAMPLING.split(), *common]

    tokenizer, tuned = at("tokenizer"), ["--init-from", at("sft")]
    training = ["train-tokenizer", "--input", at("text.jsonl"), "--vocab-size", str(VOCABULARY), "--output", tokenizer]
    start = ["--init-from", flags.init_from] if flags.init_from else [*FRESH.split(), "--tokenizer-model", tokenizer]
    judged = ["--reward-model", at("reward"), "--eval-data", at("held-out.jsonl"), "--samples-dir", at("samples")]
    return [
        *([] if flags.init_from else [training]),
        stage("sft", "answers", *start),
        stage("reward", "pairs", *tuned, "--eval-share", "0.02"),
        stage("ppo", "prompts", *tuned, *judged, *SAMPLING.split(), "--log-interval", "1"),
        ["plot", at("ppo-metrics.jsonl"), "--output", at("ppo.png")],
        sample("sft"),
        sample("ppo"),
    ]


def samples_of(folder: Path, stage: str) -> list[tuple[str, str]]:
    """Each held-out prompt, and that stage's answer."""
    with (folder / f"{stage}-samples.jsonl").open(encoding="utf-8") as file:
        return [(record["input"]["prompt"], record["completion"]) for record in map(json.loads, file)]
