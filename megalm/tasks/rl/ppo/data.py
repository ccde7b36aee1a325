"""PPO's prompts, and its reference, reward and value models, checked before any rank starts. Needs no torch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from megalm.checkpoint.format import open_step
from megalm.checkpoint.load import open_model
from megalm.checkpoint.source import ModelSource
from megalm.config.flags import with_flags_set
from megalm.config.validation import resolve_layout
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
from megalm.tasks.finetune.data import RowRecipe
from megalm.tasks.finetune.encoder import TextEncoder
from megalm.tasks.finetune.preview import ScoredText
from megalm.tasks.rl.ppo.config import PpoSettings
from megalm.tasks.rl.rewards import Prompt, check_function
from megalm.tokenizer.load import Tokenizer, tokenizer_in
from megalm.tokenizer.resolve import prompt_bos, with_bos
from megalm.training.reference import Reference, required
from megalm.training.run import Run, without_dropout
from megalm.training.start import Start

VERSION = 2
VALUE = "value"  # The value model's name in a checkpoint.
INITIAL_VALUE_STD = 0.01  # A randomly initialised value head's outputs are this small, to add little noise.
# A row's prompt is in the first of these columns that it has.
COLUMNS = ("prompt", *CHAT_COLUMNS, "instruction", "chosen", "text")


def read_prompt(arrays: Arrays) -> Prompt:
    return Prompt(arrays["tokens"].astype(np.int64), *json.loads(arrays["notes"].tobytes()))


class PromptEncoder(TextEncoder):
    dtypes: Mapping[str, str] = {"tokens": "<i4", "notes": "u1"}
    forms = PROMPT_HEADERS

    def __init__(self, run: Run[PpoSettings], tokenizer: Tokenizer | None) -> None:
        super().__init__(run, tokenizer)
        self.column, self.pad = run.settings.ppo.token_column, run.settings.ppo.pad_token_id
        self.max_length = run.seq_length - run.settings.ppo.max_new_tokens
        self.for_function = run.settings.scoring.reward_function is not None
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
class PPOModels:
    reference: Reference
    reward: ModelPlan | None
    value: ModelPlan
    tokenizer: Tokenizer | None
    identities: dict[str, str | None]  # Stored in checkpoints, to recognise the reference and the reward on resume.
    lines: list[str]  # Warnings and notes for the log.


def resolve_models(run: Run[PpoSettings], start: Start, tokenizer: Tokenizer | None) -> PPOModels:
    settings, scoring = run.settings, run.settings.scoring
    saved = start.state["data"].get("ppo") if start.state else {}
    if saved is None:
        raise UserError("that checkpoint is not of a PPO run. Give it as --init-from, with a new --save folder.")
    _check_run(run, tokenizer)
    reference = required(run.reference)
    reward, lines = None, []
    if scoring.reward_model:
        reward = open_model(scoring.reward_model)
        lines += _check_reward(run, reward, tokenizer)
    elif scoring.reward_function:
        check_function(scoring.reward_function)

    reward_identity = reward.identity if reward else scoring.reward_function
    identities = {"reference": reference.identity, "folder": reference.folder, "reward": reward_identity}
    if saved and saved["reward"] != identities["reward"]:
        if not settings.data.allow_data_change:
            raise UserError(
                "the reward is not the one that the checkpoint was trained on. Go back to its --reward-model or "
                "--reward-function, or add --allow-data-change."
            )
        lines.append("data changed: the reward")
    if (scoring.unfinished_score or 0) > 0:
        lines.append("warning: --missing-eos-penalty is the score itself, and is usually negative.")

    new_head = replace(run.config, num_labels=1, score_std=INITIAL_VALUE_STD * run.config.hidden_size**-0.5)
    value = open_step(start.source.folder, VALUE) if saved and start.source else reward
    value_plan = _model_plan(run, value.folder, value.config) if value else _model_plan(run, reference.folder, new_head)
    heads = value_plan.config.num_query_groups
    if heads < settings.layout.tp and heads != run.config.num_query_groups:
        raise UserError(f"the value model has {heads} KV heads, unlike the policy. Use --tp {heads} or less.")
    reward_plan = _model_plan(run, reward.folder, reward.config) if reward else None
    return PPOModels(reference, reward_plan, value_plan, tokenizer, identities, lines)


def _check_run(run: Run[PpoSettings], tokenizer: Tokenizer | None) -> None:
    settings = run.settings
    if settings.ppo.max_new_tokens >= run.seq_length:
        raise UserError(
            f"--max-new-tokens {settings.ppo.max_new_tokens} leaves no room for a prompt in --seq-length "
            f"{run.seq_length}. Use {run.seq_length // 2}, say."
        )
    if not run.config.eos_token_ids and settings.scoring.unfinished_score is not None:
        raise UserError("the model has no end token to miss. Give --eod-token, or --missing-eos-penalty none.")
    if tokenizer is None and (settings.scoring.reward_function or settings.samples.samples_dir):
        raise UserError("--reward-function and --samples-dir need text, and so a tokenizer. Give --tokenizer-model.")


def _check_reward(run: Run[PpoSettings], reward: ModelSource, tokenizer: Tokenizer | None) -> list[str]:
    """Checks that the reward model can read the policy's token ids. Returns warnings."""
    config, name = reward.config, f"--reward-model {run.settings.scoring.reward_model}"
    if config.num_labels != 1:
        raise UserError(f"{name} does not give one score for a text. `megalm reward` trains a model that does.")
    rm_tokenizer = tokenizer_in(reward.folder) if tokenizer else None
    mismatch = tokenizer and rm_tokenizer and not tokenizer.vocabulary.items() <= rm_tokenizer.vocabulary.items()
    if mismatch or config.vocab_size < run.config.vocab_size:
        raise UserError(
            f"{name} has another tokenizer or a smaller vocabulary than the policy. Train one from the policy's "
            "own starting point, or call it from a --reward-function, which gets text."
        )
    if (limit := longest_text(config)) and limit < run.seq_length:
        raise UserError(f"{name} reads at most {limit} tokens. Use --seq-length {limit}.")
    if rm_tokenizer and prompt_bos(None, reward, rm_tokenizer) != run.vocabulary.bos:
        return [f"warning: only one of the policy and {name} starts a text prompt with BOS. Both get the policy's."]
    return []


def _model_plan(run: Run[PpoSettings], folder: str | Path, config: ModelConfig) -> ModelPlan:
    """A model with a scalar head may have another shape than the policy, so its layout is checked and balanced anew."""
    try:
        ep = run.layout.ep if config.num_experts else 1  # A dense model beside a sparse policy has no use for EP.
        resolve_layout(with_flags_set(run.settings, pipeline_layers=(), ep=ep), config, run.layout.world, trains=False)
    except UserError as error:
        raise UserError(f"for the reward model, {error}") from None
    layers = balanced_layers(config, run.seq_length, len(run.settings.layout.pipeline_layers))
    return ModelPlan(str(folder), without_dropout(config), layers)


class PpoRecipe(RowRecipe[PpoSettings, PPOModels]):
    task = "megalm.tasks.rl.ppo.task:PPO"
    has_prompts = True
    encoder = PromptEncoder

    def configure(self, settings: PpoSettings, config: ModelConfig) -> ModelConfig:
        return without_dropout(super().configure(settings, config))

    def needs_reference(self, settings: PpoSettings) -> bool:
        return True

    def resources(self, run: Run[PpoSettings], start: Start, tokenizer: Tokenizer | None) -> PPOModels:
        return resolve_models(run, start, tokenizer)

    def scored_texts(self, arrays: Arrays) -> list[ScoredText]:
        """The prompt, for previews. None of it is scored: the loss is on the sampled completion."""
        return [ScoredText("prompt", arrays["tokens"], np.zeros(len(arrays["tokens"]), bool))]

    def generated_tokens(self, settings: PpoSettings) -> int:
        return settings.ppo.max_new_tokens


RECIPE = PpoRecipe()
