"""`megalm pretrain`."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from megalm.cli.parser import parse
from megalm.config.flags import non_default, with_flags_set
from megalm.config.megatron import REPLACED
from megalm.launch.start import fail_together
from megalm.tasks.pretrain.config import PretrainSettings

ABOUT = "Trains a language model. With no model, data or --config at all, it trains a small demo model."
TASK = "megalm.tasks.pretrain.task:Pretrain"
DEMO_DATA = "python-library"
DEMO = (
    "--arch llama --num-layers 4 --hidden-size 128 --num-attention-heads 8 --num-query-groups 4 --vocab-size 257 "
    "--seq-length 128 --global-batch-size 16 --lr 3e-3 --lr-decay-style cosine --eval-iters 4"
)


def main(words: Sequence[str]) -> int:
    settings = fail_together(_parse, words)
    from megalm.cli.train import (
        launcher_world,  # After parsing, so that --help is quick.
        print_config,
        start,
    )
    from megalm.tasks.pretrain.data import outline, prepare
    from megalm.training.start import find_start

    demo = is_demo(settings, words)
    if demo:
        length = [] if settings.run.train_samples else ["--train-iters", "60"]
        settings = fail_together(_parse, [*DEMO.split(), *length, *words])
    if settings.run.print_config:
        return print_config(fail_together(lambda: outline(settings, find_start(settings), launcher_world())))
    if not demo:
        return start(fail_together(prepare, settings, launcher_world()), TASK)

    from megalm.data.builtin_corpus import END_OF_DOCUMENT, write_bytes

    with tempfile.TemporaryDirectory(prefix="megalm-demo-") as folder:
        prefix = write_bytes(Path(folder, DEMO_DATA))
        job = fail_together(
            prepare,
            with_flags_set(settings, data_path=(str(prefix),), eod_token=str(END_OF_DOCUMENT)),
            launcher_world(),
        )
        notice = "No model or data was given: training the demo model on the bytes of Python's own library."
        return start(replace(job, notices=(notice, *job.notices)), TASK, demo=True)


def _parse(words: Sequence[str]) -> PretrainSettings:
    return parse(PretrainSettings, words, "pretrain", ABOUT, REPLACED)


def is_demo(settings: PretrainSettings, words: Sequence[str]) -> bool:
    data, saving = settings.data, settings.saving
    paths = data.data_path + data.train_data_path + data.valid_data_path + data.test_data_path
    named = non_default(settings.model) + non_default(settings.start) + non_default(settings.tokenizer)
    if paths or named or any(word.partition("=")[0] == "--config" for word in words):
        return False
    from megalm.checkpoint.run_folder import peek

    source = (
        fail_together(peek, Path(saving.load)) if saving.load else None
    )  # Another model than the demo's needs its data.
    trained_on = source.state["settings"].get("data_path", []) if source and source.state else [DEMO_DATA]
    return [Path(path).name for path in trained_on] == [DEMO_DATA]
