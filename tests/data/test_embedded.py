from hypothesis import given, settings
from hypothesis import strategies as st

from megalm.data.builtin_corpus import _cut, documents


def test_a_few_megabytes_of_prose_and_code_in_a_fixed_mixed_order():
    texts = list(documents())
    assert 2e6 < sum(map(len, texts)) < 10e6 and len(set(texts)) == len(texts)
    assert texts == list(documents())
    for half in (texts[: len(texts) // 2], texts[len(texts) // 2 :]):
        assert any("def __init__(self" in text for text in half) and any('" statement\n***' in text for text in half)


@settings(max_examples=50)
@given(st.lists(st.sampled_from(["a" * 1500, "b", " ", "\n", "\n\n"]), max_size=30).map("".join))
def test_cutting_loses_only_white_space(text):
    assert [word for piece in _cut(text) for word in piece.split()] == text.split()
