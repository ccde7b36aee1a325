import argparse
from array import array
from functools import cache
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split

from megalm.data.preprocess import word_cache as preprocess_words
from megalm.data.preprocess.word_cache import LLAMA_3, QWEN_2, WordCache, word_pattern
from megalm.tokenizer.backends import JsonTokenizer

PLAIN, BYTES = ByteLevel(add_prefix_space=False), ByteLevel(add_prefix_space=False, use_regex=False)
STEPS = {
    "gpt2": PLAIN,
    "smollm": Sequence([Digits(individual_digits=True), PLAIN]),
    "llama3": Sequence([Split(tokenizers.Regex(LLAMA_3), "isolated"), BYTES]),
    "qwen2": Sequence([Split(tokenizers.Regex(QWEN_2), "isolated"), BYTES]),
}
PARTS = [*" " * 6, *"\n\n\r\t\x1c\x85\xa0\u2000\u2028\u180e\u200b\u0301\u0338", *"ae's1._<日", "'ll", "<s>", "<l>"]
texts = st.lists(st.lists(st.sampled_from(PARTS), max_size=40).map("".join), min_size=1, max_size=8)


@cache
def trained(name):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = STEPS[name]
    # Every pair of parts is in the text, so that a wrong cut undoes a merge.
    corpus = [first + second for first in PARTS for second in PARTS]
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=ByteLevel.alphabet(), show_progress=False)
    backend.train_from_iterator(corpus, trainer)
    return backend.to_str()


def made(name, *added, **components):
    backend = tokenizers.Tokenizer.from_str(trained(name))
    backend.add_tokens(list(added))
    for attribute, component in components.items():
        setattr(backend, attribute, component)
    return JsonTokenizer(backend, {})


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("extras", [False, True])
def test_words_tokenize_alone_as_they_do_together(name, extras, monkeypatch):
    monkeypatch.setattr(preprocess_words, "MAX_MISS_SHARE", 2)
    monkeypatch.setattr(preprocess_words, "MAX_WORDS", 100)
    added = ("   ", "1a", *(AddedToken(text, lstrip=text == "<l>", normalized=False) for text in ("<s>", "<l>", "e e")))
    tokenizer = made(name, *added, normalizer=normalizers.NFC()) if extras else made(name)
    words = WordCache(tokenizer, "H")
    assert words.word is not None

    @settings(max_examples=60)
    @given(texts)
    def check(batch):
        assert [list(array("H", ids)) for ids in words.encode(batch)] == [
            tokenizer.backend.encode(t).ids for t in batch
        ]
        assert len(words.known) <= 100

    check()
    pairs = [f"a{first}{second}{last}" for first in PARTS for second in PARTS for last in ("", " a")]
    assert [list(array("H", ids)) for ids in words.encode(pairs)] == tokenizer.encode_batch(pairs)


@pytest.mark.parametrize(
    ("added", "components"),
    [
        (["New York"], {"normalizer": normalizers.NFC()}),
        ([AddedToken("<r>", rstrip=True)], {}),
        ([AddedToken(" w", single_word=True)], {}),
        ([], {"normalizer": normalizers.Strip()}),
        ([], {"pre_tokenizer": ByteLevel(add_prefix_space=True)}),
        ([], {"pre_tokenizer": BYTES}),
        ([], {"pre_tokenizer": Sequence([Split(tokenizers.Regex(".{3}"), "isolated"), BYTES])}),
    ],
)
def test_any_other_tokenizer_gets_whole_documents(added, components):
    assert word_pattern(made("gpt2", *added, **components)) is None


def test_only_short_words_are_kept():
    words = WordCache(made("gpt2"), "H")
    words.encode([Path(argparse.__file__).read_text(), " " + "x" * 1000])
    assert " the" in words.known and max(map(len, words.known)) <= 64
