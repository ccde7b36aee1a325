"""The small model that `pretrain`, `plan` and `verify` use when they are given no model, data or --config."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from megalm.config.flags import non_default, with_flags_set
from megalm.tasks.pretrain.config import PretrainSettings

DEMO_FLAGS = {
    **dict(arch="llama", num_layers=4, hidden_size=128, num_attention_heads=8, num_query_groups=4, vocab_size=257),
    **dict(seq_length=128, global_batch_size=16, lr=3e-3, lr_decay_style="cosine", eval_iters=4),
}
DEMO_STEPS = 60
DEMO_DATA = "python-library"
FOLDER_PREFIX = "megalm-demo-data-"
DEMO_NOTICE = "No model or data was given: training the demo model on the bytes of Python's own library."


def is_demo(settings: PretrainSettings, words: Sequence[str]) -> bool:
    data, load = settings.data, settings.saving.load
    paths = data.data_path + data.train_data_path + data.valid_data_path + data.test_data_path
    named = non_default(settings.model) + non_default(settings.start) + non_default(settings.tokenizer)
    if _names_demo_data(data.data_path) and Path(data.data_path[0]).parent.name.startswith(FOLDER_PREFIX):
        return True  # These are a demo run's own settings, and its data was temporary.
    if paths or named or any(word.partition("=")[0] == "--config" for word in words):
        return False
    from megalm.checkpoint.run_folder import peek

    # --load resumes the demo only if its checkpoint was trained on the demo's data.
    source = peek(Path(load)) if load else None
    trained_on = source.state["settings"].get("data_path", []) if source and source.state else [DEMO_DATA]
    return _names_demo_data(trained_on)


def _names_demo_data(paths: Sequence[str]) -> bool:
    return [Path(path).name for path in paths] == [DEMO_DATA]


@contextmanager
def with_demo_data(settings: PretrainSettings) -> Iterator[PretrainSettings]:
    from megalm.data.builtin_corpus import END_OF_DOCUMENT, write_bytes

    with tempfile.TemporaryDirectory(prefix=FOLDER_PREFIX) as folder:
        prefix = write_bytes(Path(folder, DEMO_DATA))
        yield with_flags_set(settings, data_path=(str(prefix),), eod_token=str(END_OF_DOCUMENT))
