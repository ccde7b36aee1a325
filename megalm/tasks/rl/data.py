"""The prompts and the rewards of PPO and GRPO, checked before any rank starts. Needs no torch."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from megalm.checkpoint.load import open_model
from megalm.checkpoint.lora import base_folder, with_base
from megalm.checkpoint.source import ModelSource
from megalm.config.flags import with_flags_set
from megalm.config.frozen import frozen_settings
from megalm.config.settings import Settings
from megalm.config.validation import check_backend, resolve_layout
from megalm.data.rows.conversation import Conversation, Message
from megalm.data.rows.dataset import Arrays
from megalm.data.rows.encode import Dropped, Encoded, Fields, MalformedRow
from megalm.data.rows.fields import integers_of, real_span
from megalm.data.rows.forms import CHAT_COLUMNS, PROMPT_HEADERS
from megalm.data.rows.template import ChatTemplate, encode_prefix
from megalm.errors import UserError
from megalm.inference.config import longest_text
from megalm.models.config import ModelConfig
from megalm.models.spec import balanced_layers
from megalm.plugins.load import check_exists
from megalm.tasks.finetune.data import RowRecipe
from megalm.tasks.finetune.encoder import TextEncoder
from megalm.tasks.finetune.preview import ScoredText
from megalm.tasks.rl.config import RLSettings
from megalm.tokenizer.load import Tokenizer, tokenizer_in
from megalm.tokenizer.resolve import prompt_bos, with_bos
from megalm.training.reference import required
from megalm.training.run import Run, without_dropout
from megalm.training.start import Start

VERSION = 2
# A row's prompt is in the first of these columns that it has.
COLUMNS = ("prompt", *CHAT_COLUMNS, "instruction", "chosen", "text")
OTHER_TOKENIZER = (
    "has another tokenizer or a smaller vocabulary than the policy. Train one from the policy's own starting point, or "
    "call it from a --reward-function, which gets text."
)

SettingsT = TypeVar("SettingsT", bound=RLSettings)
ModelsT = TypeVar("ModelsT", bound="RLModels")


class Prompt(NamedTuple):
    """A prompt, with what is needed to score its completions."""

    tokens: np.ndarray
    chat_suffix: list[int]  # What the chat template puts after the stop token. A reward model was trained with it.
    reference: str | None  # The row's own answer, for ROUGE.
    original: Any = None  # The prompt's text or messages, for a reward function.
    columns: Mapping[str, Any] = {}  # The row's other columns, for a reward function.


def read_batch(rows: Sequence[Arrays]) -> list[Prompt]:
    """The prompts of a batch. Each has every column of the batch, so that the columns do not depend on the layout."""
    prompts = [read_prompt(arrays) for arrays in rows]
    blank = dict.fromkeys(name for prompt in prompts for name in prompt.columns)
    return [prompt._replace(columns={**blank, **prompt.columns}) for prompt in prompts]


def read_prompt(arrays: Arrays) -> Prompt:
    return Prompt(arrays["tokens"].astype(np.int64), *json.loads(arrays["notes"].tobytes()))


class PromptEncoder(TextEncoder):
    dtypes: Mapping[str, str] = {"tokens": "<i4", "notes": "u1"}
    forms = PROMPT_HEADERS

    def __init__(self, run: Run[RLSettings], tokenizer: Tokenizer | None) -> None:
        super().__init__(run, tokenizer)
        self.column, self.pad = run.settings.rollout.token_column, run.settings.rollout.pad_token_id
        self.max_length = run.seq_length - run.settings.rollout.max_new_tokens
        self.for_function = bool(run.settings.scoring.reward_function)
        self.chat_suffix = _chat_suffix(self.template) if tokenizer else []
        self.key += [VERSION, self.column, self.pad, self.max_length, self.for_function]

    def encode(self, fields: Fields) -> Encoded | Dropped:
        name, prompt, warnings = self._from_ids(fields, self.column) if self.column else self._from_text(fields)
        if not len(prompt.tokens):
            raise MalformedRow(f"{name!r} has no tokens")
        self.check_ids(prompt.tokens, name)
        if len(prompt.tokens) + len(prompt.chat_suffix) > self.max_length:
            reason = f"--seq-length less --max-new-tokens leaves only {self.max_length} tokens for the prompt"
            return Dropped(reason, warnings)
        notes: list[object] = [prompt.chat_suffix, prompt.reference]
        if self.for_function:
            taken = (name, "prompts", "completions")
            notes += [prompt.original, {key: value for key, value in fields.items() if key not in taken}]
        stored = np.frombuffer(json.dumps(notes, default=str).encode(), np.uint8)
        return Encoded({"tokens": prompt.tokens, "notes": stored}, warnings=warnings)

    def _from_ids(self, fields: Fields, name: str) -> tuple[str, Prompt, list[str]]:
        self.refuse_bos_flag()
        tokens = integers_of(fields, name)
        tokens = self.check_ids(tokens[real_span(tokens, self.pad, None)], name)
        text = self.tokenizer.decode(tokens.tolist()) if self.tokenizer and self.for_function else None
        answer = fields.get("completion")
        return name, Prompt(tokens, [], answer if isinstance(answer, str) else None, text), self.warnings_for_ids

    def _from_text(self, fields: Fields) -> tuple[str, Prompt, list[str]]:
        """The prompt's column, the prompt, and warnings. One token too many is enough to drop a prompt."""
        parser = self.parser(fields)
        found = parser.prompt(COLUMNS)
        limit = max(self.max_length, 0) + 1
        if isinstance(found.content, str):
            tokens = with_bos(encode_prefix(self.template.tokenizer, found.content, limit)[0], self.bos)
            suffix = []
        else:
            self.refuse_bos_flag()
            tokens = self.template.prompt_tokens(found.content, limit)
            suffix = self.chat_suffix
        prompt = Prompt(np.array(tokens, np.int64), suffix, found.reference, found.original)
        return found.column, prompt, parser.warnings()


def _chat_suffix(template: ChatTemplate) -> list[int]:
    """The tokens that the template puts after the stop token of a chat's last answer."""
    if (stop := template.stop_token()) is None:
        return []
    marker = "\ufdd1"  # A Unicode noncharacter, which no template writes.
    text = template.render(Conversation((Message("user", "?"), Message("assistant", marker))))
    after = template.tokenizer.encode_batch([text.partition(marker)[2]])[0]
    return after[after.index(stop) + 1 :] if stop in after else []


@dataclass(frozen=True)
class ModelPlan:
    folder: str  # Where the model's initial weights are.
    config: ModelConfig
    pipeline_layers: tuple[int, ...]


@dataclass(frozen=True)
class RLModels:
    reward: ModelPlan | None
    tokenizer: Tokenizer | None
    reward_identity: str  # Stored in checkpoints, to recognise the rewards on resume.
    lines: list[str]  # Warnings and notes for the log.


def resolve_models(run: Run[RLSettings], start: Start, tokenizer: Tokenizer | None, task: str) -> RLModels:
    settings, scoring = run.settings, run.settings.scoring
    saved = start.state["data"].get(task) if start.state else {}
    if saved is None:
        raise UserError(
            f"that checkpoint is not of a {task.upper()} run. Give it as --init-from, with a new --save folder."
        )
    required(run.reference)
    _check_run(run, tokenizer)
    identities = list(scoring.reward_function or ())
    for name in identities:
        check_exists("--reward-function", name)
    plan, lines = None, []
    if scoring.reward_model:
        check_backend(frozen_settings(settings))
        reward = with_base(open_model(scoring.reward_model), hints=[base_folder(run.config)])
        lines += _check_reward(run, reward, tokenizer)
        plan = model_plan(run, reward.folder, reward.config)
        identities.append(reward.identity)

    identity = weighted_sum(identities, scoring.weights)
    if saved and saved["reward"] != identity:
        if not settings.data.allow_data_change:
            raise UserError(
                "the reward is not the one that the checkpoint was trained on. Go back to its --reward-model, "
                "--reward-function and --reward-weights, or add --allow-data-change."
            )
        lines.append("data changed: the reward")
    if (scoring.unfinished_score or 0) > 0:
        lines.append("warning: --missing-eos-penalty is the score itself, and is usually negative.")
    return RLModels(plan, tokenizer, identity, lines)


def weighted_sum(names: Sequence[str], weights: Sequence[float]) -> str:
    """The rewards as a formula."""
    return " + ".join(
        name if weight == 1 else f"{weight} x {name}" for name, weight in zip(names, weights, strict=True)
    )


def check_room(settings: RLSettings, seq_length: int) -> None:
    if settings.rollout.max_new_tokens >= seq_length:
        raise UserError(
            f"--max-new-tokens {settings.rollout.max_new_tokens} leaves no room for a prompt in --seq-length "
            f"{seq_length}. Use {seq_length // 2}, say."
        )


def _check_run(run: Run[RLSettings], tokenizer: Tokenizer | None) -> None:
    settings = run.settings
    check_room(settings, run.seq_length)
    if not run.config.eos_token_ids and settings.scoring.unfinished_score is not None:
        raise UserError("the model has no end token to miss. Give --eod-token, or --missing-eos-penalty none.")
    if tokenizer is None and (settings.scoring.reward_function or settings.samples.samples_dir):
        raise UserError("--reward-function and --samples-dir need text, and so a tokenizer. Give --tokenizer-model.")


def check_reward_model(settings: RLSettings, config: ModelConfig, policy: ModelConfig, seq_length: int) -> None:
    """What the reward model's config alone can show."""
    name = f"--reward-model {settings.scoring.reward_model}"
    if config.num_labels != 1:
        raise UserError(f"{name} does not give one score for a text. `megalm reward` trains a model that does.")
    if config.vocab_size < policy.vocab_size:
        raise UserError(f"{name} {OTHER_TOKENIZER}")
    if (limit := longest_text(config)) and limit < seq_length:
        raise UserError(f"{name} reads at most {limit} tokens. Use --seq-length {limit}.")


def _check_reward(run: Run[RLSettings], reward: ModelSource, tokenizer: Tokenizer | None) -> list[str]:
    """Checks that the reward model can read the policy's token ids. Returns warnings."""
    check_reward_model(run.settings, reward.config, run.config, run.seq_length)
    name = f"--reward-model {run.settings.scoring.reward_model}"
    rm_tokenizer = tokenizer_in(reward.tokenizer_folder) if tokenizer else None
    if tokenizer and rm_tokenizer and not tokenizer.vocabulary.items() <= rm_tokenizer.vocabulary.items():
        raise UserError(f"{name} {OTHER_TOKENIZER}")
    if rm_tokenizer and prompt_bos(None, reward, rm_tokenizer) != run.vocabulary.bos:
        return [f"warning: only one of the policy and {name} starts a text prompt with BOS. Both get the policy's."]
    return []


def check_scorer_layout(resolved: Settings, config: ModelConfig) -> None:
    ep = resolved.layout.ep if config.num_experts else 1  # A dense model beside a sparse policy has no use for EP.
    try:
        resolve_layout(with_flags_set(resolved, pipeline_layers=(), ep=ep), config, None, trains=False)
    except UserError as error:
        raise UserError(f"for the reward model, {error}") from None


def model_plan(run: Run[RLSettings], folder: str | Path, config: ModelConfig) -> ModelPlan:
    """A model with a scalar head may have another shape than the policy, so its layout is checked and balanced anew."""
    check_scorer_layout(run.settings, config)
    layers = balanced_layers(config, run.seq_length, len(run.settings.layout.pipeline_layers))
    return ModelPlan(str(folder), without_dropout(config).for_length(run.seq_length), layers)


class RLRecipe(RowRecipe[SettingsT, ModelsT]):
    has_prompts = True
    encoder = PromptEncoder

    def configure(self, settings: SettingsT, config: ModelConfig) -> ModelConfig:
        return without_dropout(super().configure(settings, config))

    def scored_texts(self, arrays: Arrays) -> list[ScoredText]:
        """The prompt, for previews. None of it is scored: the loss is on the sampled completion."""
        return [ScoredText("prompt", arrays["tokens"], np.zeros(len(arrays["tokens"]), bool))]
