"""`megalm eval --eval-tasks` against lm-evaluation-harness's own transformers back end, on local tasks."""

import json
from pathlib import Path

import pytest

from support.commands import TINY, fails, logged, succeeds, texts, write_corpus
from support.finetuning import byte_tokenizer, write_rows
from support.manual_files import TEMPLATE
from support.models import tiny_model
from support.training import metrics_in

lm_eval = pytest.importorskip("lm_eval")
pytestmark = pytest.mark.peers

CAPITALS = {"France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Peru": "Lima", "Mali": "Bamako", "Japan": "Tokyo"}
QUESTION = {"doc_to_text": "The capital of {{country}} is", "fewshot_split": "test"}
FILTERS = [
    {"name": "word", "filter": [{"function": "regex", "regex_pattern": r"(\w+)"}, {"function": "take_first"}]},
    {"name": "whole", "filter": [{"function": "take_first"}]},
]
TASKS = {
    "choices": QUESTION
    | {"output_type": "multiple_choice", "doc_to_choice": "cities", "doc_to_target": "number", "num_fewshot": 2},
    "last_word": QUESTION | {"output_type": "loglikelihood", "doc_to_target": " {{city}}", "num_fewshot": 1},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "answers": QUESTION
    | {"output_type": "generate_until", "doc_to_target": "city", "num_fewshot": 1, "filter_list": FILTERS}
    | {"generation_kwargs": {"until": [".", "\n", "e"], "max_gen_toks": 6, "do_sample": False}},
}
FILES = " ".join(f"tasks/{name}.yaml" for name in TASKS)


@pytest.fixture(autouse=True)
def tasks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DISABLE_MULTIPROC", "1")
    cities, long = list(CAPITALS.values()), " ".join(texts(8, 0))
    rows = [
        {"country": country, "city": city, "cities": cities, "number": number, "text": long[: 5 + 90 * number]}
        for number, (country, city) in enumerate(CAPITALS.items())
    ]
    Path("tasks").mkdir()
    data = {
        "data_files": {"test": str(write_rows(tmp_path / "rows.jsonl", rows))},
        "cache_dir": str(tmp_path / "cache"),
    }
    for name, task in TASKS.items():
        source = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        Path(f"tasks/{name}.yaml").write_text(json.dumps(source | task))
    tiny_model("llama", tmp_path / "model", vocab_size=300, eos_token_id=0, max_position_embeddings=64)
    byte_tokenizer(tmp_path / "model", chat_template=TEMPLATE)


def assert_as_the_harness(model, flags, ranks, **options):
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    output = succeeds(
        f"eval --init-from {model} --eval-tasks {FILES} --output out --metrics-file m --seq-length 64 {flags}", ranks
    )
    theirs = HFLM(model, dtype="float32", device="cpu", max_length=64)
    manager = TaskManager(include_path="tasks", include_defaults=False)
    results = lm_eval.simple_evaluate(theirs, tasks=list(TASKS), task_manager=manager, bootstrap_iters=1000, **options)
    expected = {
        f"eval_{key.partition(',')[0]}/{task},{key.partition(',')[2]}".removesuffix(",none"): value
        for task, values in results["results"].items()
        for key, value in values.items()
        if "," in key and "stderr" not in key
    }
    (ours,) = metrics_in("m")
    assert len(expected) == 9 and ours == pytest.approx({"step": 0, "version": 1, **expected}, rel=1e-4)
    table = {(words[0], words[1]): words[3] for words in map(str.split, output.splitlines()) if len(words) == 4}
    for task, metric in (("choices", "acc"), ("choices", "acc_norm"), ("last_word", "perplexity")):
        error = results["results"][task][f"{metric}_stderr,none"]
        assert float(table[task, metric]) == pytest.approx(error, rel=1e-3, abs=1e-4)
    for task, samples in results["samples"].items():
        rows = [row for row in metrics_in("out") if row["set"] == task]
        assert len(rows) == options.get("limit", len(CAPITALS))
        for row, sample in zip(rows, samples, strict=False):
            answers = [answer for (answer,) in sample["resps"]]
            if task == "answers":
                assert row["completions"] == answers
            else:
                numbers = answers if task == "rolling" else [total for total, _ in answers]
                assert row["log_likelihoods"] == pytest.approx(numbers, rel=1e-5, abs=1e-4)
    return ours


@pytest.mark.parametrize(
    ("ranks", "flags", "options"),
    [
        (4, "--tp 2 --dp 2", {}),
        (
            2,
            "--pp 2 --eval-chat --eval-num-fewshot 1 --eval-limit 4",
            dict(apply_chat_template=True, num_fewshot=1, limit=4),
        ),
    ],
)
def test_a_tiny_model(ranks, flags, options):
    assert_as_the_harness("model", flags, ranks, **options)


@pytest.mark.hub
@pytest.mark.timeout(900)
def test_smollm2_at_tp_3_and_pp_2():
    scores = assert_as_the_harness("HuggingFaceTB/SmolLM2-135M", "--tp 3 --pp 2", 6)
    assert scores["eval_acc/choices"] > 0.5 and scores["eval_acc/last_word"] > 0


def test_a_training_run_asks_the_same_questions_each_time():
    write_corpus("web", texts(40, 0))
    flags = (
        f"pretrain {TINY} --data-path web_text_document --max-position-embeddings 64 --train-iters 2 --eval-interval 1"
    )
    succeeds(f"{flags} --lr 0 --eval-iters 0 --tp 2 --eval-tasks {FILES} --save run", ranks=2)
    succeeds(f"eval --init-from run --eval-tasks {FILES} --metrics-file m")
    first, second = logged("run", "eval_acc/choices")
    assert first | {"step": 2} == second == pytest.approx(metrics_in("m")[0], rel=1e-4)


def test_a_group_finds_the_tasks_beside_it():
    group = {"group": "both", "task": ["choices", "last_word"], "aggregate_metric_list": [{"metric": "acc"}]}
    Path("tasks/both.yaml").write_text(json.dumps(group))
    succeeds("eval --init-from model --eval-tasks tasks/both.yaml --metrics-file m")
    (scores,) = metrics_in("m")
    assert scores["eval_acc/both"] == pytest.approx((scores["eval_acc/choices"] + scores["eval_acc/last_word"]) / 2)


@pytest.mark.parametrize(
    ("changes", "word", "cause"),
    [
        ({}, "helaswag", "Did you mean hellaswag"),
        ({}, "tasks/absent.yaml", "does not exist"),
        ({"generation_kwargs": {"num_beams": 4}}, "tasks/answers.yaml", "num_beams: 4"),
        ({"unsafe_code": True}, "tasks/answers.yaml", "runs the code that the model writes"),
        ({"doc_to_text": "{{absent}}"}, "tasks/answers.yaml", "'absent' is undefined"),
        (
            {"metric_list": [{"metric": "exact_match", "regexes_to_ignore": ["("]}]},
            "tasks/answers.yaml",
            "could not run",
        ),
    ],
)
def test_refusals_reach_every_rank(changes, word, cause):
    path = Path("tasks/answers.yaml")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert cause in fails(f"eval --init-from model --eval-tasks {word} --tp 2", ranks=2)


@pytest.mark.slow
def test_the_harness_leaves_the_global_generators_to_the_users_code():
    Path("draws.py").write_text(
        "import random, numpy, megalm\n"
        "class Draws(megalm.Callback):\n"
        "    def on_log(self, training, metrics):\n"
        "        return {'python': random.random(), 'numpy': numpy.random.rand()}\n"
    )
    write_corpus("web", texts(40, 0))
    flags = "--data-path web_text_document --train-iters 3 --log-interval 1 --eval-interval 1 --eval-iters 0"
    succeeds(f"pretrain {TINY} {flags} --eval-tasks tasks/last_word.yaml --callbacks draws.py:Draws --save run")
    assert all(len({record[name] for record in logged("run")}) == 3 for name in ("python", "numpy"))
