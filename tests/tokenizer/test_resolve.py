"""Which tokenizer a run gets from its flags, its data's record and its starting model."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import sentencepiece

from megalm.config.settings import TokenizerFlags
from megalm.data.pretraining.record import Record, keep_tokenizer
from megalm.errors import UserError
from megalm.tokenizer.load import load_tokenizer
from megalm.tokenizer.resolve import resolve_tokenizer
from support.finetuning import END, byte_tokenizer
from support.tokenizer_folders import SPACED_TEXTS, write_tokenizer


@pytest.fixture
def world(tmp_path):
    """Data and a checkpoint that share a tokenizer, and a second tokenizer."""
    for name in ("model", "other"):
        (tmp_path / name).mkdir()
    own = byte_tokenizer(tmp_path / "model", special=("<a>", END))
    other = byte_tokenizer(tmp_path / "other", special=("<b>", END))
    state = {"vocabulary": {"size": own.vocab_size, "eod": own.eod, "fingerprint": own.fingerprint}}
    return SimpleNamespace(
        own=own,
        other=other,
        other_flags=TokenizerFlags(tokenizer_model=str(tmp_path / "other")),
        record=Record(own.fingerprint, own.vocab_size, 7, True, keep_tokenizer(own.files(), tmp_path)),
        source=SimpleNamespace(
            folder=tmp_path / "model",
            tokenizer_folder=tmp_path / "model",
            state=state,
            files=own.files,
            config=SimpleNamespace(vocab_size=own.vocab_size),
        ),
    )


@pytest.mark.parametrize("use", ["ids", "text", "inference"])
def test_the_end_token_is_the_flags_then_the_datas_then_the_models(world, use):
    def eod(word, record):
        return resolve_tokenizer(TokenizerFlags(eod_token=word), record, world.source, use)[1].eod

    assert (eod(None, None), eod(None, world.record), eod("9", world.record)) == (world.own.eod, 7, 9)
    assert eod("<a>", world.record) == eod("<a>", None) == world.own.vocabulary["<a>"]


def test_training_may_change_the_tokenizer_and_inference_may_not(world):
    tokenizer, vocabulary = resolve_tokenizer(world.other_flags, None, world.source, "text", "chatml")
    assert vocabulary.fingerprint == world.other.fingerprint and "<|im_start|>" in tokenizer.config["chat_template"]
    with pytest.raises(UserError, match="trained with another tokenizer"):
        resolve_tokenizer(world.other_flags, None, world.source, "inference")


def test_data_of_another_tokenizer_is_refused(world):
    with pytest.raises(UserError, match="than the one named"):
        resolve_tokenizer(world.other_flags, world.record, None, "ids")
    with pytest.raises(UserError, match="than the model in"):
        resolve_tokenizer(TokenizerFlags(), Record(world.other.fingerprint, 9, None, False), world.source, "ids")


@pytest.mark.parametrize(
    ("eod_token", "use", "template"), [("<a>", "ids", None), (None, "text", "chatml"), (None, "inference", None)]
)
def test_a_missing_tokenizer_is_refused_when_one_is_needed(eod_token, use, template):
    with pytest.raises(UserError, match="--tokenizer-model"):
        resolve_tokenizer(TokenizerFlags(eod_token=eod_token), None, None, use, template)


def test_tokenized_data_does_not_import_tokenizers(world):
    script = f"""
import sys
from pathlib import PosixPath
from megalm.tokenizer.resolve import Record, TokenizerFlags, resolve_tokenizer
assert resolve_tokenizer(TokenizerFlags(eod_token="9"), {world.record!r}, None, "ids")[1].files
assert "tokenizers" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("kind", [None, "SentencePieceTokenizer"])
@pytest.mark.parametrize("stored_with", ["data", "checkpoint"])
def test_a_named_sentencepiece_folder_keeps_the_ids_of_the_data_or_checkpoint(tmp_path, stored_with, kind):
    write_tokenizer(tmp_path / "in", "model")
    made = load_tokenizer(TokenizerFlags(tokenizer_model=str(tmp_path / "in"), tokenizer_type=kind))
    folder = keep_tokenizer(made.files(), tmp_path)
    record = Record(made.fingerprint, made.vocab_size, made.eod, True, folder)
    state = {"vocabulary": {"size": made.vocab_size, "eod": made.eod, "fingerprint": made.fingerprint}}
    source = SimpleNamespace(folder=folder, state=state, files=made.files, config=made)
    stored = (record, None) if stored_with == "data" else (None, source)
    tokenizer, vocabulary = resolve_tokenizer(TokenizerFlags(tokenizer_model=str(tmp_path / "in")), *stored, "text")
    assert tokenizer.encode_batch(SPACED_TEXTS) == made.encode_batch(SPACED_TEXTS)
    assert vocabulary.files == made.files()
    library = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "in" / "tokenizer.model"))
    assert (tokenizer.encode_batch(SPACED_TEXTS) == library.encode(SPACED_TEXTS)) == bool(kind)
