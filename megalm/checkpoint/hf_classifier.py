"""What an export changes so that transformers gives a reward model's or rater's scores, offset aside."""

import json
from dataclasses import replace

import torch

from megalm.checkpoint.base import ModelSource
from megalm.config.model import ModelConfig
from megalm.data.tokenizer import Tokenizer, tokenizer_in
from megalm.errors import UserError
from megalm.parallel.pieces import WEIGHT, TensorShard


def as_classifier(source: ModelSource) -> tuple[ModelConfig, dict[str, bytes]]:
    """The model's settings and the tokenizer's files, which agree on the padding."""
    files, tokenizer = source.files(), tokenizer_in(source.folder)
    files.pop("generation_config.json", None)
    pad, token = _padding(source.config, tokenizer)
    for name in files.keys() & {"tokenizer_config.json", "special_tokens_map.json"}:
        entries = {key: value for key, value in json.loads(files[name]).items() if key != "pad_token"}
        files[name] = json.dumps(entries | ({"pad_token": token} if token else {}), indent=2).encode() + b"\n"
    return replace(_without_score_bias(source), pad_token_id=pad), files


def _padding(config: ModelConfig, tokenizer: Tokenizer | None) -> tuple[int | None, str | None]:
    """transformers reads the last token that is not padding, so a reward model's end token must not pad.

    An id that is no special token is not named to the tokenizer, which would then split text differently.
    """
    special = {tokenizer.vocabulary[token]: token for token in tokenizer.special_tokens()} if tokenizer else {}
    named = [tokenizer.vocabulary.get(tokenizer.config.get("pad_token") or "")] if tokenizer else []
    ends = {*config.eos_token_ids, tokenizer and tokenizer.eod} if config.is_reward_model else set()
    preferred = [config.pad_token_id, *named]
    last_rows = range(config.vocab_size - 1, config.vocab_size - 2 - len(ends), -1)
    choices = [*(pad for pad in preferred if pad in special), *special, *preferred, *last_rows]
    pad = next((pad for pad in choices if pad is not None and 0 <= pad < config.vocab_size and pad not in ends), None)
    return pad, None if pad is None else special.get(pad)


def _without_score_bias(source: ModelSource) -> ModelConfig:
    """transformers' heads have no bias, so it becomes part of the offset."""
    config = source.config
    if not config.score_bias:
        return config
    if config.num_labels > 1:
        raise UserError(f"transformers cannot express the bias of each of the {config.num_labels} outputs.")
    bias = torch.empty(1, dtype=torch.float64, device="cpu")
    source.read_into([TensorShard(WEIGHT, "score.bias", (1,), (0,), bias, True)])
    return replace(config, score_bias=False, score_offset=config.score_offset - bias.item())
