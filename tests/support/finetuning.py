"""A tiny model with a tokenizer, and the commands that train on rows, on ranks that start at once."""

import json
import os
import shlex
import signal
from dataclasses import replace
from pkgutil import resolve_name

import tokenizers

from megalm.cli.parser import parse
from megalm.tasks.sft.config import SftSettings
from megalm.tasks.sft.data import RECIPE
from megalm.tasks.sft.task import SFT
from megalm.tokenizer.backends import JsonTokenizer
from megalm.training.trainer import train
from support.training import metrics_of, on_ranks, this_device

END = "<|endoftext|>"
WORDS = ["the", "of", "and", "to", "that", "for", "with", "was", "this", "have", "from", "one", "not", "but", "what"]


class Stamped(SFT):
    """Finishes by noting a number that depends on the weights, unless a file `die` has it killed first."""

    def on_train_end(self, say):
        model = self.model
        if os.path.exists("die"):
            os.kill(os.getpid(), signal.SIGKILL)
        size = sum(piece.view.abs().sum() for piece in model.backend.shards() if piece.kind == "weight")
        return replace(model.config, pad_token_id=int(size) % model.config.vocab_size)


def byte_tokenizer(folder=None, special=(END,), **config):
    """The special tokens, then 256 bytes, then a few merges. Saved in `folder` if one is given."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300, special_tokens=list(special), initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([" ".join(WORDS)], trainer)
    tokenizer = JsonTokenizer(backend, {"eos_token": END, **config})
    for name, content in tokenizer.files().items() if folder else ():
        (folder / name).write_bytes(content)
    return tokenizer


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def finetune_run(flags, recipe=RECIPE, settings=SftSettings):
    return recipe.prepare(parse(settings, shlex.split(flags), "finetune", ""), None)


def _train(run, task):
    train(this_device(), run, resolve_name(task))


def run_task(run, task, **options):
    on_ranks(run, _train, task, **options)


def finetune(flags, recipe=RECIPE, settings=SftSettings, **options):
    """The whole command. Returns the lines of --metrics-file, if there is one."""
    run = finetune_run(flags, recipe, settings)
    run_task(run, recipe.task, **options)
    return metrics_of(run)
