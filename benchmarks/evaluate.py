"""Multiple-choice questions on SmolLM2-135M, beside lm-evaluation-harness's transformers back end.

Both sides run the same local task through the harness, so the times include its prompts and its tokenization.
"""

import json
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.compare import Side, race, speedup, table, this_device
from benchmarks.workloads import set_up_as_a_rank
from megalm.cli.demo.pretrain import write_rows
from megalm.cli.parser import parse
from megalm.data.builtin_corpus import documents
from megalm.tasks.evaluate.config import EvalSettings
from megalm.tasks.evaluate.data import prepare
from megalm.tasks.evaluate.scorer import Scorer
from megalm.tasks.generate.task import load_for_inference

MODEL = "HuggingFaceTB/SmolLM2-135M"
QUESTIONS, CHOICES = 16, 4
# The ranges of a prompt's and a choice's words. The harness already shares a prompt whose choices are one token each.
SHAPES = {"short answers": ((15, 35), (2, 8)), "endings of a story": ((25, 60), (12, 25))}
BATCH_SIZES = (1, 8, 32)


def write_task(folder: Path, prompt_words: tuple[int, int], choice_words: tuple[int, int]) -> None:
    generator = np.random.default_rng(0)
    words = (word for text in documents() for word in text.split() if word.isalpha())

    def text(lengths: tuple[int, int]) -> str:
        return " ".join(islice(words, generator.integers(*lengths)))

    rows = [
        {"prompt": text(prompt_words), "choices": [text(choice_words) for _ in range(CHOICES)], "answer": 0}
        for _ in range(QUESTIONS)
    ]
    write_rows(folder / "rows.jsonl", rows)
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    task = dict(task="quiz", dataset_path="json", dataset_kwargs=data, test_split="test", output_type="multiple_choice")
    columns = dict(doc_to_text="prompt", doc_to_choice="choices", doc_to_target="answer")
    (folder / "quiz.yaml").write_text(json.dumps(task | columns))


def ours(model: str, task: str) -> Iterator[float]:
    words = ["--init-from", model, "--eval-tasks", task, *set_up_as_a_rank().split()]
    run = prepare(parse(EvalSettings, words, "eval", ""), None)
    loaded = load_for_inference(run, this_device())
    scorer = Scorer(run.data.benchmarks, loaded.mesh)
    while True:
        yield sum(sum(row["log_likelihoods"]) for row in scorer.score(loaded, keep_rows=True).rows)


def theirs(model: str, task: str, batch_size: int) -> Iterator[float]:
    from lm_eval.evaluator import evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    device = this_device()
    dtype = "bfloat16" if device.type == "cuda" else "float32"
    loaded = HFLM(model, dtype=dtype, device=device.type, batch_size=batch_size)
    tasks = TaskManager(include_defaults=False).load([task])
    tasks["tasks"]["quiz"].set_config("num_fewshot", 0)
    while True:
        samples = evaluate(loaded, tasks, bootstrap_iters=0)["samples"]["quiz"]
        yield sum(total for sample in samples for ((total, _),) in sample["resps"])


def run(model: str = MODEL, repeats: int = 3) -> str:
    rows = []
    for name, shape in SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            write_task(Path(folder), *shape)
            task = f"{folder}/quiz.yaml"
            peers = [Side(f"the harness, batches of {size}", theirs, (model, task, size)) for size in BATCH_SIZES]
            sides = race(
                [Side("megalm", ours, (model, task)), *peers], repeats, 1e-2 if this_device().type == "cuda" else 1e-5
            )
        for side in sides:
            ratio = "" if side is sides[0] else speedup(sides[0], side)
            rows.append([name, side.name, f"{QUESTIONS / side.median:.2f}", f"{side.peak_bytes / 1e6:,.0f}", ratio])
    return table(["Questions", "Scorer", "Questions/s", "Peak MB", "megalm's speedup"], rows)


if __name__ == "__main__":
    print(run())
