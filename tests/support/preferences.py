"""A tiny model with a tokenizer, the commands for reward models and raters, and transformers' scores."""

import json
import shlex

import torch
import transformers

from megalm.cli.parser import parse
from megalm.tasks.rater import data as rater_rows
from megalm.tasks.rater.config import RaterSettings
from megalm.tasks.reward import data as reward_rows
from megalm.tasks.reward.config import RewardSettings
from megalm.tasks.score.config import ScoreConfig
from megalm.tasks.score.data import prepare
from megalm.tasks.score.task import main as score
from megalm.tokenizer.resolve import Vocabulary
from megalm.training.run import resolve_run
from megalm.training.start import find_start
from support.finetuning import byte_tokenizer
from support.models import tiny_model
from support.training import COMMON, on_ranks, settings_of, this_device

CLASSIFIER = "AutoModelForSequenceClassification"
REWARD, RATER = (reward_rows.RECIPE, RewardSettings), (rater_rows.RECIPE, RaterSettings)


def tiny_folder(folder, labels=0, **tokenizer):
    """A Llama whose end token, 0, is also its padding. With `labels` it has a scalar head."""
    head = {"auto": CLASSIFIER, "num_labels": labels} if labels else {}
    tiny_model("llama", folder, vocab_size=320, eos_token_id=0, **head)
    return byte_tokenizer(folder, pad_token="<|endoftext|>", **tokenizer)


def classifier_run(flags):
    """A run that needs no data, for a model with a scalar head."""
    settings = settings_of(COMMON + flags)
    return resolve_run(settings, find_start(settings), Vocabulary(), 32, None)


def their_scores(folder, texts):
    """Of token lists, one at a time, at the very last token, and with no offset."""
    model = getattr(transformers, CLASSIFIER).from_pretrained(folder, pad_token_id=None)
    with torch.no_grad():
        return torch.cat([model(torch.tensor([text])).logits for text in texts]).double().numpy()


def _score(run):
    score(this_device(), run)


def run_score(flags):
    """The rows that were written."""
    run = prepare(parse(ScoreConfig, shlex.split(flags), "score", ""), None)
    on_ranks(run, _score)
    with open(run.data.config.output) as file:
        return [json.loads(line) for line in file]
