"""`python -m benchmarks.dpo_preferences [--seeds N...] [DPO FLAGS]`: DPO moves SmolLM2-135M's preferences.

The labels are made by a rule: praise animals, and criticise machines. Both kinds of word are chosen equally often, so a
model that ignores the subject is right half of the time. The held-out subjects are in no training prompt.
transformers, and not megalm, measures the exported model.
"""

import argparse
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers

from benchmarks.compare import table
from megalm.cli.demo.pretrain import echo_and_run, unused_folder, write_rows

MODEL = "HuggingFaceTB/SmolLM2-135M"
TRAINING = "--global-batch-size 16 --train-iters 20 --lr 5e-5 --log-interval 5"
PROMPTS = ("The {} is", "That {} was", "I find this {}")
PRAISE = (" wonderful", " lovely", " great", " beautiful", " amazing")
BLAME = (" terrible", " awful", " horrible", " bad", " ugly")
# Animals and machines, to train on and to hold out.
SUBJECTS = {
    "train": (
        "dog cat horse cow sheep rabbit lion bear wolf owl duck frog whale monkey deer pig",
        "car truck printer laptop phone engine tractor drill camera oven elevator radio pump robot train boat",
    ),
    "held-out": (
        "tiger goat fox eagle dolphin elephant penguin squirrel turtle zebra parrot camel",
        "bus scanner dishwasher motorcycle television microwave generator helicopter toaster blender projector van",
    ),
}


def prompts_of(split: str) -> Iterator[tuple[str, bool]]:
    """Each prompt, and whether the rule prefers praise after it."""
    for subjects, praised in zip(SUBJECTS[split], (True, False), strict=True):
        yield from ((prompt.format(subject), praised) for prompt in PROMPTS for subject in subjects.split())


def pairs_of(split: str) -> list[dict[str, str]]:
    return [
        {"prompt": prompt, "chosen": good if praised else bad, "rejected": bad if praised else good}
        for prompt, praised in prompts_of(split)
        for good, bad in itertools.product(PRAISE, BLAME)
    ]


@torch.no_grad()
def agreement(folder: str | Path) -> float:
    """The share of held-out pairs in which the chosen word is the likelier one."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.eos_token
    prompts, praised = zip(*prompts_of("held-out"), strict=True)
    inputs = tokenizer(list(prompts), padding=True, padding_side="right", return_tensors="pt")
    hidden = model.base_model(**inputs).last_hidden_state[range(len(prompts)), inputs.attention_mask.sum(1) - 1]
    words = [token for (token,) in tokenizer([*PRAISE, *BLAME], add_special_tokens=False).input_ids]
    praise, blame = model.get_output_embeddings()(hidden)[:, words].chunk(2, 1)
    return float(((praise[:, :, None] > blame[:, None]) == torch.tensor(praised)[:, None, None]).float().mean())


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--output", type=Path, default=Path("runs/dpo-preferences"))
    options, flags = parser.parse_known_args(words)
    folder = unused_folder(options.output)
    write_rows(folder / "train.jsonl", pairs_of("train"))
    rows = [["before", "", f"{agreement(MODEL):.1%}"]]
    for seed in options.seeds:
        save, export, metrics = (folder / f"{name}-{seed}" for name in ("run", "model", "metrics"))
        inputs = ["--init-from", MODEL, "--train-data", folder / "train.jsonl", "--seed", seed]
        outputs = ["--save", save, "--export-to", export, "--metrics-file", metrics]
        if status := echo_and_run(["dpo", *map(str, inputs + outputs), *TRAINING.split(), *flags]):
            return status
        loss = json.loads(metrics.read_text().splitlines()[-1])["loss"]
        rows.append([f"seed {seed}", f"{loss:.3f}", f"{agreement(export):.1%}"])
    print("\n" + table(["Model", "Last training loss", "Held-out pairs ranked by the rule"], rows))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
