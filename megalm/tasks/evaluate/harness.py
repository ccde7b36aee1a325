"""lm-evaluation-harness's tasks, on a model whose requests go to megalm's ranks. Only rank 0 imports this."""

import difflib
import json
import math
import os
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from lm_eval.api.model import TemplateLM
from lm_eval.evaluator import evaluate
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from megalm.config.benchmarks import BenchmarkFlags
from megalm.data.rows.conversation import Conversation, Message
from megalm.errors import UserError
from megalm.tasks.evaluate.prompts import Prompting
from megalm.tasks.evaluate.scorer import Scores

Ask = Callable[..., Any]  # Has all ranks answer a request: ("likelihoods", pairs) or ("generate", ...).
PYTHON_SEED, SEED = 0, 1234  # The harness's own defaults, which decide the few-shot examples.
NO_FILTER = "none"
BOOTSTRAP_RESAMPLES = 1000  # For the standard error of a metric that is not a mean, such as perplexity.
# Generation options of transformers that megalm has only with this value.
ONLY_VALUE = {"num_beams": 1, "repetition_penalty": 1, "num_return_sequences": 1}


class Harness:
    def __init__(self, flags: BenchmarkFlags, prompting: Prompting) -> None:
        self.flags = flags
        self.prompting = prompting
        with _as_user_error("load"), _seeded():
            self.loaded = _load(flags.eval_tasks)
            for name, task in self.loaded["tasks"].items():
                self._configure(name, task)

    def _configure(self, name: str, task: Any) -> None:
        if getattr(task, "UNSAFE_CODE", False):
            raise UserError(f"the task {name} runs the code that the model writes. Run it in lm_eval, on an export.")
        own = task.get_config("num_fewshot")
        if own == 0 and self.flags.eval_num_fewshot:
            raise UserError(f"the task {name} takes no few-shot examples. Drop it, or --eval-num-fewshot.")
        task.set_config(
            "num_fewshot", (own or 0) if self.flags.eval_num_fewshot is None else self.flags.eval_num_fewshot
        )
        if task.get_config("output_type") == "generate_until":
            _sampling(task.get_config("generation_kwargs"), self.prompting.max_length)

    def metric_names(self) -> list[str]:
        """The names that the tasks and their groups are expected to report."""
        tasks, groups = self.loaded["tasks"], self.loaded.get("groups", {})
        members = {name: [task] for name, task in tasks.items()} | {n: g.get_all_tasks() for n, g in groups.items()}
        names = (
            _metric_name(f"{metric},{entry['name']}", name)
            for name, found in members.items()
            for task in found
            for metric in task.aggregation()
            for entry in task.get_config("filter_list") or [{"name": NO_FILTER}]
        )
        return list(dict.fromkeys(names))

    def evaluate(self, ask: Ask, keep_rows: bool, standard_errors: bool) -> Scores:
        """Every call asks the same questions."""
        chat = self.flags.eval_chat
        resamples = BOOTSTRAP_RESAMPLES if standard_errors else 0
        os.environ["DISABLE_MULTIPROC"] = "1"  # Otherwise the harness's bootstrap forks this rank once for each core.
        with _as_user_error("run"), _seeded(), redirect_stdout(sys.stderr):
            for task in self.loaded["tasks"].values():
                task.set_fewshot_seed(SEED)
            options = dict(limit=self.flags.eval_limit, apply_chat_template=chat, fewshot_as_multiturn=chat)
            model = _Model(self.prompting, ask)
            results = evaluate(model, self.loaded, bootstrap_iters=resamples, log_samples=keep_rows, **options)
        rows = [row for name, samples in results.get("samples", {}).items() for row in _rows(name, samples)]
        scores = Scores({}, {}, rows)
        for name, values in results["results"].items():
            for key, value in values.items():
                if "," in key and isinstance(value, int | float | np.number):
                    table = scores.standard_errors if "_stderr," in key else scores.metrics
                    table[_metric_name(key.replace("_stderr,", ","), name)] = float(value)
        return scores


class _Model(TemplateLM):
    """Tokenizes, truncates and decodes by the rules of the harness's transformers back end."""

    tokenizer_name = "megalm"

    def __init__(self, prompting: Prompting, ask: Ask) -> None:
        super().__init__()
        self.prompting = prompting
        self.ask = ask
        self.template = prompting.template()
        self.encode = lru_cache(8)(lambda text, add_bos: prompting.encode([text], add_bos)[0])

    @property
    def eot_token_id(self) -> int:
        return self.prompting.first_token

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self.encode(string, add_special_tokens is not False)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        messages = tuple(Message(entry["role"], entry["content"]) for entry in chat_history)
        text = self.template.render(Conversation(messages), add_generation_prompt)
        if add_generation_prompt:
            return text
        last = messages[-1].content  # The model goes on with this message, so its end token is cut off.
        last = last if last in text else last.strip()
        return text[: text.rindex(last) + len(last)]

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        pairs = [(context or [self.eot_token_id], tokens) for _, context, tokens in requests]
        return list(map(tuple, self.ask("likelihoods", pairs)))

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        texts = (self.tok_encode(request.args[0]) for request in requests)
        rolling = (get_rolling_token_windows(ids, self.eot_token_id, self.prompting.max_length, 1) for ids in texts)
        windows = [list(map(make_disjoint_window, of_text)) for of_text in rolling]
        found = iter(self.ask("likelihoods", [window for of_text in windows for window in of_text]))
        return [math.fsum(total for total, _ in islice(found, len(of_text))) for of_text in windows]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        by_options: dict[str, list[int]] = {}
        for number, request in enumerate(requests):
            by_options.setdefault(json.dumps(request.args[1], sort_keys=True), []).append(number)
        tokenizer = self.prompting.tokenizer
        special = {tokenizer.vocabulary[token] for token in tokenizer.special_tokens()}
        texts = {}
        for options, numbers in by_options.items():
            until, sampling = _sampling(json.loads(options), self.prompting.max_length)
            room = self.prompting.max_length - sampling["max_new_tokens"]
            prompts = [self.tok_encode(requests[number].args[0])[-room:] or [self.eot_token_id] for number in numbers]
            for number, tokens in zip(numbers, self.ask("generate", prompts, until, sampling), strict=True):
                text = tokenizer.decode([token for token in tokens if token not in special])
                texts[number] = postprocess_generated_text(text, until, None)
        return [texts[number] for number in range(len(requests))]


def _load(words: Sequence[str]) -> dict[str, Any]:
    files = {word: Path(word).expanduser() for word in words if word.endswith((".yaml", ".yml"))}
    for file in files.values():
        if not file.is_file():
            raise UserError(f"--eval-tasks {file} does not exist.")
    # A group names other tasks, which may be the harness's own or lie beside its file. Finding those takes seconds.
    groups = {word: yaml.load(file.read_bytes(), yaml.BaseLoader).get("group") for word, file in files.items()}
    folders = [file.parent for word, file in files.items() if groups[word]]
    manager = TaskManager(
        include_path=folders, include_defaults=bool(folders) or any(word not in files for word in words)
    )
    chosen: list[str] = []
    for word in words:
        matches = [groups[word] or str(files[word])] if word in files else manager.match_tasks([word])
        if not matches:
            close = " or ".join(difflib.get_close_matches(word, manager.all_tasks))
            advice = f"Did you mean {close}?" if close else "`lm-eval ls tasks` lists them."
            raise UserError(f"lm-evaluation-harness has no task {word!r}. {advice}")
        chosen += matches
    return manager.load(list(dict.fromkeys(chosen)))


def _sampling(generation_kwargs: dict[str, Any], max_length: int) -> tuple[list[str], dict[str, Any]]:
    """A task's stop strings, and its arguments for SamplingParams."""
    options = dict(normalize_gen_kwargs(generation_kwargs))
    until, new_tokens = [text for text in options.pop("until") if text], options.pop("max_gen_toks")
    samples, temperature = options.pop("do_sample"), options.pop("temperature", 1.0)
    filters = {name: options.pop(name, None) or None for name in ("top_k", "top_p")}
    for name, value in options.items():
        if name not in ONLY_VALUE or value != ONLY_VALUE[name]:
            raise UserError(f"a task generates with {name}: {value}, which megalm cannot do. Leave that task out.")
    if new_tokens >= max_length:
        raise UserError(f"a task generates up to {new_tokens} tokens, and the model reads only {max_length} in all.")
    sampling = {"temperature": temperature, "seed": SEED, **filters} if samples and temperature else {"greedy": True}
    return until, {"max_new_tokens": new_tokens, **sampling}


def _metric_name(key: str, task: str) -> str:
    """`acc,none` becomes `acc/TASK`, and `exact_match,strict` becomes `exact_match/TASK,strict`."""
    metric, _, filter_name = key.partition(",")
    return f"{metric}/{task}" + ("" if filter_name == NO_FILTER else f",{filter_name}")


def _rows(task: str, samples: Sequence[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """The harness logs a row once for each filter. Here it gets one line, with the metrics of them all."""
    rows: dict[int, dict[str, Any]] = {}
    for sample in samples:
        answers = [answer for repeats in sample["resps"] for answer in repeats]
        if all(isinstance(answer, str) for answer in answers):
            results: dict[str, Any] = {"completions": answers}
        else:
            results = {"log_likelihoods": [answer[0] if isinstance(answer, tuple) else answer for answer in answers]}
        row = rows.setdefault(sample["doc_id"], {"set": task, "input": sample["doc"], **results})
        suffix = "" if sample["filter"] == NO_FILTER else f",{sample['filter']}"
        numbers = (name for name in sample["metrics"] if isinstance(sample[name], int | float | np.number))
        row |= {name + suffix: float(sample[name]) for name in numbers}
    return iter(rows.values())


@contextmanager
def _seeded() -> Iterator[None]:
    """The harness draws from the global generators. So may a reward function, which must not start again each time."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(PYTHON_SEED)
    np.random.seed(SEED)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _as_user_error(action: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
        raise UserError(f"lm-evaluation-harness could not {action} --eval-tasks. {cause}.") from None
