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
from megalm.config.validation import check_backend, resolve_layout
from megalm.data.rows.chat import CLOSE, Chat
from megalm.data.rows.dataset import Arrays
from megalm.data.rows.encode import Dropped, Encoded, Fields, MalformedRow
from megalm.data.rows.fields import field_of, integers_of, list_of, messages_of, real_span, shortened, text_of
from megalm.errors import UserError
from megalm.inference.config import longest_text
from megalm.models.config import ModelConfig
from megalm.models.spec import balanced_layers
from megalm.tasks.finetune.data import RowRecipe, TextEncoder
from megalm.tasks.rl.ppo.config import PpoSettings, frozen_settings
from megalm.tasks.rl.rewards import Prompt, check_function
from megalm.tokenizer.load import Tokenizer, tokenizer_in
from megalm.tokenizer.resolve import prompt_bos, with_bos
from megalm.training.run import Run, without_dropout
from megalm.training.start import Reference, Start, find_reference

VERSION = 1
VALUE = "value"  # The value model's name in a checkpoint.
INITIAL_VALUE_STD = 0.01  # A randomly initialised value head's outputs are this small, to add little noise.


def read_prompt(arrays: Arrays) -> Prompt:
    return Prompt(arrays["tokens"].astype(np.int64), *json.loads(arrays["notes"].tobytes()))


class PromptEncoder(TextEncoder):
    dtypes: Mapping[str, str] = {"tokens": "<i4", "notes": "u1"}
    forms = (("prompt",), ("messages",))

    def __init__(self, run: Run[PpoSettings], tokenizer: Tokenizer | None) -> None:
        super().__init__(run, tokenizer)
        self.column, self.pad = run.settings.ppo.token_column, run.settings.ppo.pad_token_id
        self.max_length = run.seq_length - run.settings.ppo.max_new_tokens
        self.for_function = run.settings.scoring.reward_function is not None
        self.chat_suffix = _chat_suffix(self.chat) if self.chat and self.chat.template else []
        self.key += [VERSION, self.column, self.pad, self.max_length, self.for_function]

    def encode(self, fields: Fields) -> Encoded | Dropped:
        name = self.column or ("messages" if fields.get("prompt") is None and "messages" in fields else "prompt")
        prompt = self._from_ids(fields, name) if self.column else self._from_text(fields, name)
        if not len(prompt.tokens):
            raise MalformedRow(f"{name!r} has no tokens")
        self.check_ids(prompt.tokens, name)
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
        return [f"first prompt: {shortened(self.decode(arrays['tokens'].tolist()))}"]

    def _from_ids(self, fields: Fields, name: str) -> Prompt:
        self.refuse_bos_flag()
        tokens = integers_of(fields, name)
        tokens = self.check_ids(tokens[real_span(tokens, self.pad, None)], name)
        text = self.chat.tokenizer.decode(tokens.tolist()) if self.chat and self.for_function else None
        return Prompt(tokens, [], None, text)

    def _from_text(self, fields: Fields, name: str) -> Prompt:
        value = field_of(fields, name)
        chat = self.require_chat()
        if name != "messages" and not isinstance(value, list):
            tokens = chat.tokenizer.encode_batch([text_of(value, name)])[0]
            return Prompt(np.array(with_bos(tokens, self.bos), np.int64), [], None, value)
        self.refuse_bos_flag()
        messages = messages_of(value, name)
        answer = messages.pop()["content"] if messages[-1]["role"] == "assistant" else None
        if not messages:
            raise MalformedRow(f"{name!r} has nothing before the assistant's answer")
        tools = list_of(fields["tools"], "tools") if fields.get("tools") else None
        return Prompt(np.array(chat.tokens(messages, True, tools), np.int64), self.chat_suffix, answer, messages)


def _chat_suffix(chat: Chat) -> list[int]:
    if (stop := chat.stop_token()) is None:
        return []
    exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": CLOSE}]
    after = chat.tokenizer.encode_batch([chat.render(exchange).partition(CLOSE)[2]])[0]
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
    reference = find_reference(settings, start, Reference(saved["folder"], saved["reference"]) if saved else None)
    reward, lines = None, []
    if scoring.reward_model:
        reward = open_model(scoring.reward_model)
        lines += _check_reward(run, reward, tokenizer)
    elif scoring.reward_function:
        check_function(scoring.reward_function)

    folder = str(Path(reference.folder).resolve())
    reward_identity = reward.identity if reward else scoring.reward_function
    identities = {"reference": reference.identity, "folder": folder, "reward": reward_identity}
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
    check_backend(frozen_settings(settings))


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
        resolve_layout(with_flags_set(run.settings, pipeline_layers=()), config, run.layout.world, trains=False)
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

    def resources(self, run: Run[PpoSettings], start: Start, tokenizer: Tokenizer | None) -> PPOModels:
        return resolve_models(run, start, tokenizer)

    def generated_tokens(self, settings: PpoSettings) -> int:
        return settings.ppo.max_new_tokens


RECIPE = PpoRecipe()
