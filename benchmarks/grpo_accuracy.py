"""`python -m benchmarks.grpo_accuracy [--seeds N...] [GRPO FLAGS]`: GRPO raises SmolLM2-135M's held-out accuracy.

Each prompt asks for the second of three numbers. Naming any of the three is the answer's form, and is right a third of
the time, so the table gives that apart.
"""

import argparse
import itertools
import json
import random
import re
import sys
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.compare import table
from megalm.cli.demo.pretrain import echo_and_run, unused_folder, write_rows

MODEL = "HuggingFaceTB/SmolLM2-135M"
HELD_OUT, TRAINED = 100, 2000
TRAINING = (
    "--reward-function benchmarks.grpo_accuracy:correct --global-batch-size 8 --max-new-tokens 3 --temperature 0.7 "
    "--train-iters 15 --lr 1e-5 --lr-decay-style constant --seq-length 32 --log-interval 1"
)


def first_number(text: str) -> int | None:
    return int(found[1]) if (found := re.match(r"\s*([0-9]+)", text)) else None


def correct(completions: list[str], numbers: list[list[int]], **_: Any) -> list[bool]:
    return [first_number(text) == three[1] for text, three in zip(completions, numbers, strict=True)]


def write_data(folder: Path) -> None:
    triples = random.Random(0).sample(list(itertools.permutations(range(10, 100), 3)), HELD_OUT + TRAINED)
    rows = [{"prompt": "The second number in {}, {}, {} is".format(*three), "numbers": three} for three in triples]
    write_rows(folder / "held-out.jsonl", rows[:HELD_OUT])
    write_rows(folder / "train.jsonl", rows[HELD_OUT:])


def run(*command: object) -> None:
    if status := echo_and_run(list(map(str, command))):
        sys.exit(status)


def measure(model: object, folder: Path, name: str) -> list[str]:
    """A row of the table. Decoding is greedy, and a token longer than in training, so that a third digit is seen."""
    output = folder / f"{name}.jsonl"
    files = ["--input", folder / "held-out.jsonl", "--output", output]
    run("generate", "--init-from", model, *files, "--greedy", "--max-new-tokens", 4, "--batch-size", HELD_OUT)
    records = [json.loads(line) for line in output.read_text().splitlines()]
    texts, numbers = [record["completion"] for record in records], [record["input"]["numbers"] for record in records]
    named = mean(first_number(text) in three for text, three in zip(texts, numbers, strict=True))
    return [name, f"{named:.0%}", f"{mean(correct(texts, numbers)):.0%}"]


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--output", type=Path, default=Path("runs/grpo-accuracy"))
    options, flags = parser.parse_known_args(words)
    folder = unused_folder(options.output)
    write_data(folder)
    rows = []
    for seed in options.seeds:
        save, metrics = folder / f"seed-{seed}", folder / f"metrics-{seed}.jsonl"
        inputs = ["--init-from", options.model, "--train-data", folder / "train.jsonl", "--seed", seed]
        run("grpo", *inputs, *TRAINING.split(), "--save", save, "--metrics-file", metrics, *flags)
        rows.append(measure(save, folder, save.name))
    rows.insert(0, measure(options.model, folder, "before"))
    print("\n" + table(["Model", "Names one of the three", "Accuracy"], rows))


if __name__ == "__main__":
    main(sys.argv[1:])
