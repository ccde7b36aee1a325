"""`megalm demo-rlhf`: SFT, a reward model and PPO on made-up requests, through the commands that a user would type."""

import itertools
import json
import random
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megalm.cli.demo.pretrain import echo_and_run, unused_folder, write_rows
from megalm.config.flags import flag

TOPICS = {
    "animals": ("dog", "cat", "horse", "bird", "fish", "bear"),
    "foods": ("bread", "rice", "cheese", "soup", "cake", "milk"),
    "colors": ("red", "blue", "green", "yellow", "black", "white"),
    "places": ("city", "park", "school", "beach", "farm", "river"),
}
WORDS = [word for words in TOPICS.values() for word in words]
NAMES = ("Ann", "Ben", "Carl", "Dan", "Eve", "Fred", "Grace", "Henry", "Ivan", "Jane", "Kim", "Leo", "Mary", "Nick")
OPENINGS = ("Tell", "Give", "Show", "Send", "Teach", "Write")
AMOUNTS = ("some", "a few", "several")
ON_TOPIC = 0.3  # The probability that an answer's word is drawn from the topic's words instead of from all words.
HELD_OUT = 128
ANSWERS = 4000
PAIRS = 8000
REFERENCE_PAIRS = 256  # Enough to find a reward model's mean score, which takes a larger model long on all pairs.


def true_score(prompt: str, completion: str) -> float:
    """The fraction of the answer's words that are on topic. Models see only preferences, never this score."""
    words = completion.split()
    return sum(word in _topic_words(prompt) for word in words) / max(1, len(words))


def make_rows(seed: int) -> dict[str, list[dict[str, Any]]]:
    """The rows of each data file, by file name. The prompts of `held-out` appear in no other file."""
    rng = random.Random(seed)
    prompts = [" ".join(parts) + ":" for parts in itertools.product(OPENINGS, NAMES, AMOUNTS, TOPICS)]
    rng.shuffle(prompts)
    held_out, seen = prompts[:HELD_OUT], prompts[HELD_OUT:]
    answers = [{"prompt": prompt, "completion": _answer(prompt, rng)} for prompt in rng.choices(seen, k=ANSWERS)]
    pairs = [_pair(prompt, rng) for prompt in rng.choices(seen, k=PAIRS)]
    return {
        "text": [{"text": row["prompt"] + row["completion"]} for row in answers],
        "answers": answers,
        "pairs": pairs,
        "reference": pairs[:REFERENCE_PAIRS],
        "prompts": [{"prompt": prompt} for prompt in seen],
        "held-out": [{"prompt": prompt} for prompt in held_out],
    }


def _topic_words(prompt: str) -> tuple[str, ...]:
    return TOPICS[prompt.split()[-1].rstrip(":")]


def _answer(prompt: str, rng: random.Random) -> str:
    pools = (_topic_words(prompt) if rng.random() < ON_TOPIC else WORDS for _ in range(rng.randint(3, 5)))
    return "".join(f" {rng.choice(pool)}" for pool in pools)


def _pair(prompt: str, rng: random.Random) -> dict[str, str]:
    while True:
        worse, better = sorted((_answer(prompt, rng) for _ in range(2)), key=lambda answer: true_score(prompt, answer))
        if true_score(prompt, worse) < true_score(prompt, better):
            return {"prompt": prompt, "chosen": better, "rejected": worse}


MODEL = "--arch llama --num-layers 2 --hidden-size 64 --num-attention-heads 4 --init-method-std 0.1 --seq-length 64"
VOCAB_SIZE = 400
# Each stage's flags: first for the randomly initialised model, then for a pretrained one.
STAGES = {
    "sft": (
        "--train-iters 300 --global-batch-size 32 --lr 3e-3 --lr-warmup-iters 10 --log-interval 50",
        "--train-iters 30 --global-batch-size 16 --lr 1e-4 --lr-warmup-iters 3 --log-interval 10 --seq-length 64",
    ),
    "reward": (
        "--train-iters 240 --global-batch-size 32 --lr 2e-3 --lr-warmup-iters 10 --log-interval 40",
        "--train-iters 50 --global-batch-size 32 --lr 1e-4 --lr-warmup-iters 5 --log-interval 10",
    ),
    "ppo": (
        "--train-iters 40 --global-batch-size 64 --lr 5e-4 --eval-interval 10 --kl-coef 0.3 --missing-eos-penalty -5",
        "--train-iters 22 --global-batch-size 32 --lr 3e-5 --value-warmup-iters 8 --ppo-epochs 2 "
        "--missing-eos-penalty -5",
    ),
}
SAMPLING = "--max-new-tokens 8 --temperature 1"


@dataclass(frozen=True)
class DemoFlags:
    """Demo."""

    output: str = flag("runs/demo-rlhf", "folder for the demo's outputs; gets a numeric suffix if it is in use")
    seed: int = flag(1234, "random seed for the generated data and for every training stage", least=0)
    init_from: str | None = flag(None, "a small pretrained model, like EleutherAI/pythia-70m (default: random weights)")
    cpu: bool = flag(False, "use the CPU even if there is a GPU")


def main(flags: DemoFlags) -> int:
    """Teaches a small model to stay on topic, from preferences alone: SFT, a reward model, then PPO."""
    folder = unused_folder(Path(flags.output))
    for name, rows in make_rows(flags.seed).items():
        write_rows(folder / f"{name}.jsonl", rows)
    print(f"Wrote the data to {folder}. Of two answers, the one with more of its words on the topic is preferred.")
    for command in commands(folder, flags):
        if status := echo_and_run(command):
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

    common = ["--seed", str(flags.seed), *(["--cpu"] if flags.cpu else [])]

    def stage(name: str, data: str, *more: str) -> list[str]:
        sizes = STAGES[name][1 if flags.init_from else 0].split()
        outputs = ["--save", at(name), "--metrics-file", at(f"{name}-metrics.jsonl")]
        return [name, *more, "--train-data", at(f"{data}.jsonl"), *sizes, *outputs, *common]

    def sample(name: str) -> list[str]:
        files = ["--input", at("held-out.jsonl"), "--output", at(f"{name}-samples.jsonl")]
        several = ["--num-generations", "4", "--batch-size", "128"] if flags.init_from else []
        return ["generate", "--init-from", at(name), *files, *SAMPLING.split(), *several, *common]

    tokenizer = at("tokenizer")
    from_sft = ["--init-from", at("sft")]
    training = ["train-tokenizer", "--input", at("text.jsonl"), "--vocab-size", str(VOCAB_SIZE), "--output", tokenizer]
    start = ["--init-from", flags.init_from] if flags.init_from else [*MODEL.split(), "--tokenizer-model", tokenizer]
    reference = ["--reference-data", at("reference.jsonl")] if flags.init_from else []
    rewards = ["--reward-model", at("reward"), "--eval-data", at("held-out.jsonl"), "--samples-dir", at("samples")]
    return [
        *([] if flags.init_from else [training]),
        stage("sft", "answers", *start),
        stage("reward", "pairs", *from_sft, "--eval-share", "0.02", *reference),
        stage("ppo", "prompts", *from_sft, *rewards, *SAMPLING.split(), "--log-interval", "1"),
        ["plot", at("ppo-metrics.jsonl"), "--output", at("ppo.png")],
        sample("sft"),
        sample("ppo"),
    ]


def samples_of(folder: Path, stage: str) -> list[tuple[str, str]]:
    """Each of that stage's answers to the held-out prompts, after its prompt."""
    with (folder / f"{stage}-samples.jsonl").open(encoding="utf-8") as file:
        return [(record["input"]["prompt"], record["completion"]) for record in map(json.loads, file)]
