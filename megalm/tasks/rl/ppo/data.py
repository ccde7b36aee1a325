"""PPO's prompts, and its reference, reward and value models, checked before any rank starts. Needs no torch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from megalm.checkpoint.format import open_step
from megalm.checkpoint.load import open_model
from megalm.checkpoint.source import ModelSource
from megalm.config.deepspeed import check_installed
from megalm.config.flags import with_flags_set
from megalm.config.validation import resolve_settings
from megalm.data.rows.chat import CLOSE, Chat
from megalm.data.rows.dataset import Arrays
from megalm.data.rows.encode import Dropped, Encoded, MalformedRow
from megalm.data.rows.fields import (
    check_ids,
    field_of,
    integers_of,
    list_of,
    messages_of,
    real_span,
    shortened,
    text_of,
)
from megalm.errors import UserError
from megalm.inference.config import longest_text
from megalm.models.config import ModelConfig
from megalm.models.spec import balanced_layers
from megalm.tasks.finetune.data import Recipe, language_model
from megalm.tasks.rl.ppo.config import frozen_settings
from megalm.tasks.rl.rewards import Prompt, check_function
from megalm.tokenizer.load import Tokenizer, tokenizer_in
from megalm.tokenizer.resolve import BOS_IS_FOR_TEXT, prompt_bos, with_bos
from megalm.training.run import Run
from megalm.training.start import Start

VERSION = 1
VALUE = "value"  # The value model's name in a checkpoint.
INITIAL_VALUE_STD = 0.01  # A randomly initialised value head's outputs are this small, to add little noise.
Fields = Mapping[str, Any]


def read_prompt(arrays: Arrays) -> Prompt:
    return Prompt(arrays["tokens"].astype(np.int64), *json.loads(arrays["notes"].tobytes()))


class PromptEncoder:
    dtypes: Mapping[str, str] = {"tokens": "<i4", "notes": "u1"}
    forms = (("prompt",), ("messages",))

    def __init__(self, job: Run, tokenizer: Tokenizer | None) -> None:
        self.bos, self.vocab_size = job.vocabulary.bos, job.config.vocab_size
        self.column, self.pad = job.settings.ppo.token_column, job.settings.ppo.pad_token_id
        self.max_length = job.seq_length - job.settings.ppo.max_new_tokens
        self.bos_flagged = job.settings.chat.prepend_bos is not None
        self.for_function = job.settings.scoring.reward_function is not None
        self.chat = Chat(tokenizer) if tokenizer else None
        self.chat_suffix = _chat_suffix(self.chat) if self.chat and self.chat.template else []
        self.key = ["ppo", VERSION, self.column, self.pad, self.max_length, self.vocab_size, self.for_function]
        self.key += [self.bos, self.bos_flagged]

    def encode(self, fields: Fields) -> Encoded | Dropped:
        name = self.column or ("messages" if fields.get("prompt") is None and "messages" in fields else "prompt")
        prompt = self._from_ids(fields, name) if self.column else self._from_text(fields, name)
        if not len(prompt.tokens):
            raise MalformedRow(f"{name!r} has no tokens")
        check_ids(prompt.tokens, name, self.vocab_size)
        if len(prompt.tokens) + len(prompt.chat_suffix) > self.max_length:
            return Dropped(f"--seq-length less --max-new-tokens leaves only {self.max_length} tokens for the prompt")
        answer = fields.get("completion")
        notes: list[object] = [prompt.chat_suffix, answer if isinstance(answer, str) else prompt.reference]
        if self.for_function:
            taken = (name, "prompts", "completions")
            notes += [prompt.original, {key: value for key, value in fields.items() if key not in taken}]
        stored = np.frombuffer(json.dumps(notes, default=str).encode(), np.uint8)
        return Encoded({"tokens": prompt.tokens, "notes": stored})

    def show(self, arrays: Arrays) -> list[str]:
        ids = arrays["tokens"].tolist()
        return [f"first prompt: {shortened(self.chat.tokenizer.decode(ids) if self.chat else json.dumps(ids)[1:-1])}"]

    def _from_ids(self, fields: Fields, name: str) -> Prompt:
        self._check_no_bos_flag()
        tokens = integers_of(field_of(fields, name), name)
        tokens = tokens[real_span(tokens, self.pad, None)]
        check_ids(tokens, name, self.vocab_size)
        text = self.chat.tokenizer.decode(tokens.tolist()) if self.chat and self.for_function else None
        return Prompt(tokens, [], None, text)

    def _from_text(self, fields: Fields, name: str) -> Prompt:
        value = field_of(fields, name)
        if self.chat is None:
            raise UserError("the rows are text, but the model comes with no tokenizer. Give --tokenizer-model.")
        if name != "messages" and not isinstance(value, list):
            tokens = self.chat.tokenizer.encode_batch([text_of(value, name)])[0]
            return Prompt(np.array(with_bos(tokens, self.bos), np.int64), [], None, value)
        self._check_no_bos_flag()
        messages = messages_of(value, name)
        answer = messages.pop()["content"] if messages[-1]["role"] == "assistant" else None
        if not messages:
            raise MalformedRow(f"{name!r} has nothing before the assistant's answer")
        tools = list_of(fields["tools"], "tools") if fields.get("tools") else None
        return Prompt(np.array(self.chat.tokens(messages, True, tools), np.int64), self.chat_suffix, answer, messages)

    def _check_no_bos_flag(self) -> None:
        if self.bos_flagged:
            raise UserError(BOS_IS_FOR_TEXT)


def _chat_suffix(chat: Chat) -> list[int]:
    exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": CLOSE}]
    stop = chat.stop_token()
    if stop is None:
        return []
    after = chat.tokenizer.encode_batch([chat.render(exchange).partition(CLOSE)[2]])[0]
    return after[after.index(stop) + 1 :] if stop in after else []


@dataclass(frozen=True)
class ModelPlan:
    folder: str  # Where the model's initial weights are.
    config: ModelConfig
    pipeline_layers: tuple[int, ...]


@dataclass(frozen=True)
class PPOModels:
    reference: ModelPlan
    reward: ModelPlan | None
    value: ModelPlan
    tokenizer: Tokenizer | None
    identities: dict[str, str]  # Stored in checkpoints, to recognise the reference model and the reward on resume.
    lines: list[str]  # Warnings and notes for the log.


def resolve_models(job: Run, start: Start, tokenizer: Tokenizer | None) -> PPOModels:
    settings, scoring = job.settings, job.settings.scoring
    saved = start.state["data"].get("ppo") if start.state else {}
    if saved is None:
        raise UserError("that checkpoint is not of a PPO run. Give it as --init-from, with a new --save folder.")
    _check_run(job, tokenizer)
    reference = _reference(job, start, saved)
    reward, lines = None, []
    if scoring.reward_model:
        reward = open_model(scoring.reward_model)
        lines += _check_reward(job, reward, tokenizer)
    else:
        check_function(scoring.reward_function)

    identities = {"reference": reference.identity, "folder": str(reference.folder.resolve())}
    identities["reward"] = reward.identity if reward else scoring.reward_function
    if saved and saved["reward"] != identities["reward"]:
        if not settings.data.allow_data_change:
            raise UserError(
                "the reward is not the one that the checkpoint was trained on. Go back to its --reward-model or "
                "--reward-function, or add --allow-data-change."
            )
        lines.append("data changed: the reward")

    new_head = replace(job.config, num_labels=1, score_std=INITIAL_VALUE_STD * job.config.hidden_size**-0.5)
    value = open_step(start.source.folder, VALUE) if saved and start.source else reward
    value_plan = _model_plan(job, value or reference, value.config if value else new_head)
    heads = value_plan.config.num_query_groups
    if heads < settings.layout.tp and heads != job.config.num_query_groups:
        raise UserError(f"the value model has {heads} KV heads, unlike the policy. Use --tp {heads} or less.")
    reward_plan = _model_plan(job, reward, reward.config) if reward else None
    reference_plan = _model_plan(job, reference, job.config)
    return PPOModels(reference_plan, reward_plan, value_plan, tokenizer, identities, lines)


def _check_run(job: Run, tokenizer: Tokenizer | None) -> None:
    settings = job.settings
    if settings.ppo.max_new_tokens >= job.seq_length:
        raise UserError(
            f"--max-new-tokens {settings.ppo.max_new_tokens} leaves no room for a prompt in --seq-length "
            f"{job.seq_length}. Use {job.seq_length // 2}, say."
        )
    if not job.config.eos_token_ids and settings.scoring.unfinished_score is not None:
        raise UserError("the model has no end token to miss. Give --eod-token, or --missing-eos-penalty none.")
    if tokenizer is None and (settings.scoring.reward_function or settings.samples.samples_dir):
        raise UserError("--reward-function and --samples-dir need text, and so a tokenizer. Give --tokenizer-model.")
    if frozen_settings(settings).layout.deepspeed:
        check_installed()


def _reference(job: Run, start: Start, saved: dict[str, Any]) -> ModelSource:
    """The initial policy. Checkpoints do not store it, so a resumed run must find the same weights again."""
    if not saved:
        if start.source is None or start.source.config.num_labels:
            raise UserError("PPO improves a language model. Give one with --init-from, such as `megalm sft`'s.")
        return start.source
    for name in filter(None, (saved["folder"], job.settings.start.init_from)):
        try:
            if (source := open_model(name)).identity == saved["reference"]:
                return source
        except UserError:
            continue
    raise UserError(
        f"the model that this run started from, and measures KL against, is no longer in {saved['folder']}. "
        "Give its new place as --init-from."
    )


def _check_reward(job: Run, reward: ModelSource, tokenizer: Tokenizer | None) -> list[str]:
    """Checks that the reward model can read the policy's token ids. Returns warnings."""
    config, name = reward.config, f"--reward-model {job.settings.scoring.reward_model}"
    if config.num_labels != 1:
        raise UserError(f"{name} does not give one score for a text. `megalm reward` trains a model that does.")
    rm_tokenizer = tokenizer_in(reward.folder) if tokenizer else None
    mismatch = tokenizer and rm_tokenizer and not tokenizer.vocabulary.items() <= rm_tokenizer.vocabulary.items()
    if mismatch or config.vocab_size < job.config.vocab_size:
        raise UserError(
            f"{name} has another tokenizer or a smaller vocabulary than the policy. Train one from the policy's "
            "own starting point, or call it from a --reward-function, which gets text."
        )
    if (limit := longest_text(config)) and limit < job.seq_length:
        raise UserError(f"{name} reads at most {limit} tokens. Use --seq-length {limit}.")
    if rm_tokenizer and prompt_bos(None, reward, rm_tokenizer) != job.vocabulary.bos:
        return [f"warning: only one of the policy and {name} starts a text prompt with BOS. Both get the policy's."]
    return []


def _model_plan(job: Run, source: ModelSource, config: ModelConfig) -> ModelPlan:
    layers = job.settings.layout.pipeline_layers
    if config.num_labels:
        settings = with_flags_set(job.settings, pipeline_layers=(), eval_iters=1)
        try:
            resolve_settings(settings, config, job.seq_length, job.layout.world)
        except UserError as error:
            raise UserError(f"for the reward model, {error}") from None
        layers = balanced_layers(config, job.seq_length, len(layers))
    return ModelPlan(str(source.folder), _without_dropout(config), layers)


def _without_dropout(config: ModelConfig) -> ModelConfig:
    return replace(config, embedding_dropout=0.0, hidden_dropout=0.0, attention_dropout=0.0)


RECIPE = Recipe(
    "megalm.tasks.rl.ppo.task:PPO",
    PromptEncoder,
    lambda settings, config: _without_dropout(language_model(settings, config)),
    prompted=True,
    ready=resolve_models,
    written=lambda settings: settings.ppo.max_new_tokens,
)
