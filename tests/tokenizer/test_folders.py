"""Each kind of tokenizer folder gives transformers' ids, or is refused with the reason."""

import json
import pickle

import pytest
import sentencepiece
import tokenizers
from transformers import AutoTokenizer

from megalm.config.settings import TokenizerFlags
from megalm.data.pretraining.record import Record, keep_tokenizer
from megalm.errors import UserError
from megalm.tokenizer.load import load_tokenizer, tokenizer_in
from support.tokenizer_folders import END, KINDS, SPACED_TEXTS, TEMPLATE, TEXTS, write_llama_2, write_tokenizer

ALL_TEXTS = TEXTS + SPACED_TEXTS


def folder_of(folder, kind, **settings):
    arch = write_tokenizer(folder, kind)
    (folder / "config.json").write_text(json.dumps({"model_type": {"neox": "gpt_neox"}.get(arch, arch)}))
    if settings:
        config = folder / "tokenizer_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_the_ids_are_those_of_transformers(kind, tmp_path):
    folder = folder_of(tmp_path / "in", kind)
    ours, theirs = tokenizer_in(folder), AutoTokenizer.from_pretrained(folder)
    ids = theirs(ALL_TEXTS, add_special_tokens=False).input_ids
    assert ours.encode_batch(ALL_TEXTS) == ids
    assert [ours.encode_with_places(text)[0] for text in ALL_TEXTS] == ids
    assert (ours.vocabulary, ours.eod) == (theirs.get_vocab(), theirs.eos_token_id)
    assert ours.adds_bos() == (theirs("a").input_ids[0] == theirs.bos_token_id)

    # The copy beside preprocessed data has no config.json to go by.
    copy = Record("", 0, None, False, keep_tokenizer(ours.files(), tmp_path)).tokenizer()
    for again in copy, pickle.loads(pickle.dumps(ours)):
        assert again.encode_batch(ALL_TEXTS) == ids
        assert (again.fingerprint, again.eod, again.bos) == (ours.fingerprint, ours.eod, ours.bos)
        assert again.files() == ours.files()


def test_a_class_that_would_replace_the_saved_rules_is_not_carried(tmp_path):
    folder = folder_of(tmp_path / "in", "json", tokenizer_class="GPT2Tokenizer")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    steps = [tokenizers.pre_tokenizers.Digits(individual_digits=True), backend.pre_tokenizer]
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
    backend.save(str(folder / "tokenizer.json"))
    ids = [encoding.ids for encoding in backend.encode_batch(TEXTS)]
    ours = tokenizer_in(folder)
    assert ours.encode_batch(TEXTS) == ids != AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids
    copy = AutoTokenizer.from_pretrained(keep_tokenizer(ours.files(), tmp_path))
    assert (copy(TEXTS).input_ids, copy.bos_token) == (ids, END)
    assert ours.files()["tokenizer.json"] == (folder / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("pad", [{}, {"pad_token": {"content": "<unk>", "lstrip": False}}])
def test_llama_2_with_an_added_token_opens_in_transformers_and_still_pads_on_the_left(tmp_path, pad):
    write_llama_2(tmp_path / "in")
    tokens = tmp_path / "in" / "special_tokens_map.json"
    tokens.write_text(json.dumps(json.loads(tokens.read_text()) | pad))
    ours = tokenizer_in(tmp_path / "in").with_special_tokens(["<|user|>"])
    copy = AutoTokenizer.from_pretrained(keep_tokenizer(ours.files(), tmp_path))
    assert copy(ALL_TEXTS, add_special_tokens=False).input_ids == ours.encode_batch(ALL_TEXTS)
    assert (copy.eos_token, copy.pad_token) == ("</s>", "<unk>" if pad else None)
    assert copy.padding_side == AutoTokenizer.from_pretrained(tmp_path / "in").padding_side == "left"


def test_a_sentencepiece_file_that_is_named_itself_keeps_its_librarys_ids(tmp_path):
    model = str(folder_of(tmp_path, "model") / "tokenizer.model")
    ids = sentencepiece.SentencePieceProcessor(model_file=model).encode(ALL_TEXTS)
    assert load_tokenizer(TokenizerFlags(tokenizer_model=model)).encode_batch(ALL_TEXTS) == ids
    assert tokenizer_in(tmp_path).encode_batch(ALL_TEXTS) != ids


def test_an_ordinary_end_token_in_the_first_stored_format_splits_no_text(tmp_path):
    saved = (folder_of(tmp_path / "in", "json") / "tokenizer.json").read_bytes()
    config = {"bos_token": None, "eos_token": "e", "tokenizer_class": "PreTrainedTokenizerFast"}
    files = {"tokenizer.json": saved, "tokenizer_config.json": (json.dumps(config, indent=2) + "\n").encode()}
    ours = tokenizer_in(keep_tokenizer(files, tmp_path))
    ids = tokenizers.Tokenizer.from_buffer(saved).encode(TEXTS[0]).ids
    for tokenizer in ours, tokenizer_in(keep_tokenizer(ours.with_special_tokens(["<new>"]).files(), tmp_path)):
        assert (tokenizer.encode_batch(TEXTS)[0], tokenizer.eod) == (ids, ours.vocabulary["e"])


def test_named_templates_are_read_from_their_files(tmp_path):
    named = tokenizer_in(folder_of(tmp_path, "json")).config["chat_template"]
    assert named == [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": f"tools\n{TEMPLATE}"}]


def test_megatrons_types_keep_the_ids_of_sentencepiece_and_the_same_fingerprint(tmp_path):
    folder = folder_of(tmp_path, "both")
    ours = load_tokenizer(TokenizerFlags(tokenizer_model=str(folder), tokenizer_type="Llama2Tokenizer"))
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    assert ours.encode_batch(ALL_TEXTS) == theirs.encode(ALL_TEXTS)
    assert ours.fingerprint == tokenizer_in(folder).fingerprint
    (folder / "tokenizer.json").unlink()
    assert ours.fingerprint == tokenizer_in(folder).fingerprint


def test_an_ordinary_end_token_changes_no_ids(tmp_path):
    flags = TokenizerFlags(tokenizer_model=str(folder_of(tmp_path / "in", "json")), eod_token="a")
    ours = load_tokenizer(flags)
    folder = keep_tokenizer(ours.files(), tmp_path)
    ids = tokenizer_in(tmp_path / "in").encode_batch(TEXTS)
    assert tokenizer_in(folder).encode_batch(TEXTS) == AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids == ids
    assert tokenizer_in(folder).eod == ours.vocabulary["a"]


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("model", {"tokenizer_class": "T5Tokenizer"}, "rules of a T5Tokenizer.*--tokenizer-model .*tokenizer.model"),
        ("neox merges", {"tokenizer_class": "CLIPTokenizer"}, "how a CLIPTokenizer splits text.*save it again"),
        ("json", {"additional_special_tokens": [END, "<new>"]}, "special token '<new>', which has no id"),
        ("model", {"added_tokens_decoder": {"777": {"content": "<new>"}}}, "the id 777, but its id is 500"),
    ],
)
def test_a_folder_whose_ids_would_differ_is_refused(kind, settings, message, tmp_path):
    with pytest.raises(UserError, match=message):
        tokenizer_in(folder_of(tmp_path, kind, **settings))


def test_a_padding_token_without_an_id_leaves_the_fingerprint_alone(tmp_path):
    plain, padded = folder_of(tmp_path / "a", "json"), folder_of(tmp_path / "b", "json", pad_token="[PAD]")
    assert tokenizer_in(plain).fingerprint == tokenizer_in(padded).fingerprint
