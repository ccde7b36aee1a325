import argparse
import json
import pickle
import shutil
from pathlib import Path

import pytest
import sentencepiece
import tokenizers

from megalm.cli.main import main
from megalm.config.settings import TokenizerFlags
from megalm.errors import UserError
from megalm.tokenizer.load import load_tokenizer, tokenizer_in

CORPUS = argparse.__file__
TEXTS = ["def parse(self):\n\treturn  12345", " a café, 日本語 👩‍💻 ", "one<|endoftext|>two</s> three<|user|>hi", "\n"]


def train(folder, *words):
    return main(["train-tokenizer", "--input", CORPUS, "--vocab-size", "500", "--output", str(folder), *words])


def load(path=None, **flags):
    return load_tokenizer(TokenizerFlags(tokenizer_model=path and str(path), **flags))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder with one tokenizer in each file form."""
    folder = tmp_path_factory.mktemp("tokenizers")
    for kind in "bpe", "sentencepiece":
        assert train(folder / kind, "--kind", kind) == 0
        assert train(folder / f"{kind} chat", "--kind", kind, "--special-tokens", "<|user|>") == 0
    (folder / "merges").mkdir()
    tokenizers.Tokenizer.from_file(str(folder / "bpe/tokenizer.json")).model.save(str(folder / "merges"))
    shutil.copy(folder / "bpe/tokenizer.json", folder / "bare.json")
    shutil.copy(folder / "sentencepiece/tokenizer.model", folder / "bare.model")
    (folder / "added").mkdir()
    shutil.copy(folder / "bare.model", folder / "added/tokenizer.model")
    (folder / "added/added_tokens.json").write_text('{"<|user|>": 500}')
    return folder


def check_files(tokenizer, folder, model_type):
    from transformers import AutoTokenizer

    for name, content in tokenizer.files().items():
        (folder / name).write_bytes(content)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, "bos_token_id": 7, "eos_token_id": 7}))
    again, theirs = tokenizer_in(folder), AutoTokenizer.from_pretrained(folder)
    assert (again.fingerprint, again.eod, again.bos) == (tokenizer.fingerprint, tokenizer.eod, tokenizer.bos)
    assert again.files() == tokenizer.files()
    ids = tokenizer.encode_batch(TEXTS)
    assert again.encode_batch(TEXTS) == ids == pickle.loads(pickle.dumps(tokenizer)).encode_batch(TEXTS)
    assert theirs(TEXTS, add_special_tokens=False).input_ids == ids
    assert (theirs.eos_token_id, len(theirs)) == (tokenizer.eod, tokenizer.vocab_size)
    return theirs


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gpt_neox"])
@pytest.mark.parametrize(
    "form", ["bpe", "bpe chat", "merges", "bare.json", "sentencepiece chat", "bare.model", "added"]
)
def test_its_files_reopen_here_and_in_transformers(form, model_type, made, tmp_path):
    check_files(load(made / form), tmp_path, model_type)


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
def test_a_trained_tokenizer_is_lossless_and_compresses(kind, made):
    tokenizer, text = load(made / f"{kind} chat"), Path(CORPUS).read_text()
    assert tokenizer.vocab_size == 500
    assert [tokenizer.decode(ids) for ids in tokenizer.encode_batch(TEXTS)] == TEXTS
    assert len(tokenizer.encode_batch([text])[0]) < len(text) / 2
    assert tokenizer.vocabulary["<|user|>"] in tokenizer.encode_batch(["a<|user|>b"])[0]
    assert tokenizer.decode([tokenizer.eod, 9999]) in ("<|endoftext|>", "</s>")


def test_sentencepiece_gives_its_librarys_ids(made):
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(made / "bare.model"))
    ours = load(made / "bare.model", tokenizer_type="GPTSentencePieceTokenizer")
    assert (ours.encode_batch(TEXTS), ours.eod, ours.bos) == (theirs.encode(TEXTS), theirs.eos_id(), theirs.bos_id())
    assert load(made / "added").vocab_size == 501


def test_the_fingerprint_is_the_vocabularys(made):
    pair = load(vocab_file=str(made / "merges/vocab.json"), merge_file=str(made / "merges/merges.txt"))
    assert pair.fingerprint == load(made / "bpe").fingerprint != load(made / "bpe chat").fingerprint
    assert pair.eod == 0 and 0 not in pair.encode_batch(["<|endoftext|>"])[0]


def test_the_end_token_is_never_guessed(made, tmp_path):
    assert load(made / "bare.json").eod is None
    assert load(vocab_file=str(made / "bare.json"), tokenizer_type="HFTokenizer").eod == 0
    newline = load(made / "bare.json").encode_batch(["\n"])[0][0]
    for token, number in ("<|endoftext|>", 0), ("17", 17), ("\n", newline):
        assert load(made / "bare.json", eod_token=token).eod == number
    check_files(load(made / "bpe chat", eod_token="<|user|>"), tmp_path, "gpt2")
    (tmp_path / "tokenizer_config.json").write_text("{}")
    assert tokenizer_in(tmp_path).eod == 7
    assert load() is None and load(eod_token="3") is None and tokenizer_in(made) is None


def test_truncation_padding_dropout_and_templates_stay_out_of_the_data(made, tmp_path):
    backend = tokenizers.Tokenizer.from_file(str(made / "bare.json"))
    expected = [encoding.ids for encoding in backend.encode_batch(TEXTS)]
    backend.enable_truncation(3)
    backend.enable_padding(length=64)
    backend.model.dropout = 0.9
    backend.post_processor = tokenizers.processors.TemplateProcessing("X $A X", special_tokens=[("X", 0)])
    backend.save(str(tmp_path / "tokenizer.json"))
    assert tokenizer_in(tmp_path).encode_batch(TEXTS) == expected


def test_the_chat_template_and_added_tokens_travel_but_code_does_not(made, tmp_path):
    source = shutil.copytree(made / "bpe", tmp_path / "source")
    config = {
        "eos_token": {"__type": "AddedToken", "content": "<|end|>"},
        "added_tokens_decoder": {"500": {"content": "<|end|>", "special": True}},
        "auto_map": {"AutoTokenizer": ["code.Tokenizer", None]},
    }
    (source / "tokenizer_config.json").write_text(json.dumps(config), "utf-8-sig")
    (source / "chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
    theirs = check_files(load(source), tmp_path, "llama")
    assert theirs.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "hi<|end|>"
    assert theirs.eos_token_id == 500 and "auto_map" not in (tmp_path / "tokenizer_config.json").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tokenizer_model": "missing.json"}, "missing.json does not exist"),
        ({"tokenizer_model": "."}, "has no tokenizer.json"),
        ({"tokenizer_model": "merges/merges.txt"}, "neither a tokenizer.json nor a SentencePiece"),
        ({"tokenizer_model": "merges/vocab.json"}, "with --merge-file"),
        ({"vocab_file": "bare.json", "merge_file": "merges/merges.txt"}, "goes in --tokenizer-model"),
        ({"vocab_file": "merges/vocab.json", "merge_file": CORPUS}, "line 1 is not two tokens"),
        ({"tokenizer_type": "GPT2BPETokenizer", "vocab_file": "merges/vocab.json"}, "--merge-file"),
        ({"tokenizer_type": "HuggingFaceTokenizer"}, "needs --tokenizer-model"),
        ({"tokenizer_type": "Llama2Tokenizer", "tokenizer_model": "bpe"}, "no SentencePiece model"),
        ({"tokenizer_model": "bpe", "vocab_file": "merges/vocab.json"}, "two tokenizers"),
        ({"tokenizer_model": "bpe", "eod_token": "500"}, "an id below 500"),
        ({"tokenizer_model": "bpe", "eod_token": "</s>"}, "special tokens include '<.endoftext.>'"),
    ],
)
def test_flags_that_cannot_work(flags, message, made, monkeypatch):
    monkeypatch.chdir(made)
    with pytest.raises(UserError, match=message):
        load_tokenizer(TokenizerFlags(**flags))


def test_training_replaces_only_a_tokenizer_and_only_when_told(tmp_path, capsys):
    assert train(tmp_path) == 0
    assert train(tmp_path) == 2 and "--overwrite" in capsys.readouterr().err
    assert train(tmp_path, "--overwrite", "--kind", "sentencepiece") == 0
    (tmp_path / "notes.txt").write_text("mine")
    assert train(tmp_path, "--overwrite") == 2 and "notes.txt" in capsys.readouterr().err
    assert {path.name for path in tmp_path.iterdir()} == {"notes.txt", "tokenizer.model", "tokenizer_config.json"}


def test_training_says_when_the_size_or_the_text_will_not_do(tmp_path, capsys):
    assert train(tmp_path / "out", "--vocab-size", "100") == 2 and "at least 257" in capsys.readouterr().err
    assert train(tmp_path / "out", "--vocab-size", "260", "--kind", "sentencepiece") == 2
    assert "larger --vocab-size" in capsys.readouterr().err
    (tmp_path / "empty.txt").touch()
    assert train(tmp_path / "out", "--input", str(tmp_path / "empty.txt")) == 2 and not (tmp_path / "out").exists()
    assert train(tmp_path / "out", "--vocab-size", "50000") == 0 and "too short" in capsys.readouterr().out


def test_the_sample_is_shared_among_inputs(tmp_path, capsys):
    for word in "aardvark", "zeppelin":
        (tmp_path / f"{word}.txt").write_text(f" {word}" * 120_000)
    assert train(tmp_path / "out", "--input", f"{tmp_path}/*.txt", "--sample-mb", "1") == 0
    assert "1,000,000 characters" in capsys.readouterr().out
    assert len(load(tmp_path / "out").encode_batch([" aardvark zeppelin"])[0]) == 2


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "model_type"),
    [
        ("openai-community/gpt2", "gpt2"),
        ("EleutherAI/pythia-70m", "gpt_neox"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "llama"),
        ("google-t5/t5-small", "llama"),
    ],
)
def test_real_tokenizers(name, model_type, tmp_path):
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        ours = load(name)
    except UserError as error:
        pytest.skip(str(error))
    theirs = AutoTokenizer.from_pretrained(name)
    # The generic class: transformers 5's GPT2Tokenizer drops the digit splitting in SmolLM2's tokenizer.json.
    as_saved = PreTrainedTokenizerFast.from_pretrained(name)
    assert ours.encode_batch(TEXTS) == as_saved(TEXTS, add_special_tokens=False).input_ids
    assert ours.eod == theirs.eos_token_id
    assert check_files(ours, tmp_path, model_type).chat_template == theirs.chat_template
