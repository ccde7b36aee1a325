import pytest
from hypothesis import given
from hypothesis import strategies as st

from megalm.metrics.samples import NAMES, rouge

TEXTS = st.lists(st.sampled_from(["a", "The", "the", "cat's", "7", "café", "猫", "\n", "x_y", "!"])).map(" ".join)


def test_a_worked_example():
    # 5 of 6 and 7 words, 2 of 5 and 6 pairs, and "the cat the mat" in order.
    scores = rouge("The cat sat on the mat.", "on Monday the cat ate the mat")
    assert scores == pytest.approx({"rouge1": 10 / 13, "rouge2": 4 / 11, "rougeL": 8 / 13})
    assert rouge("", "") == rouge("a", "b") == dict.fromkeys(NAMES, 0.0)


@pytest.mark.peers
def test_it_equals_the_rouge_score_package():
    scorer = pytest.importorskip("rouge_score.rouge_scorer").RougeScorer(list(NAMES))

    @given(TEXTS, TEXTS)
    def check(text, reference):
        expected = {name: score.fmeasure for name, score in scorer.score(reference, text).items()}
        assert rouge(text, reference) == pytest.approx(expected)

    check()
