"""ROUGE F-measures, as the rouge-score package gives them without stemming.

So that figures compare with published ones, words are runs of ASCII letters and digits: other scripts score 0.
"""

import re
from collections import Counter
from collections.abc import Sequence

NAMES = ("rouge1", "rouge2", "rougeL")
WORD = re.compile(r"[a-z0-9]+")


def rouge(text: str, reference: str) -> dict[str, float]:
    ours, theirs = WORD.findall(text.lower()), WORD.findall(reference.lower())
    longest = _f_measure(_longest_common(ours, theirs), len(ours), len(theirs))
    return dict(zip(NAMES, (_overlap(ours, theirs, 1), _overlap(ours, theirs, 2), longest), strict=True))


def _f_measure(shared: int, ours: int, theirs: int) -> float:
    return 2 * shared / (ours + theirs) if shared else 0.0


def _overlap(first: Sequence[str], second: Sequence[str], n: int) -> float:
    ours, theirs = (Counter(zip(*(words[at:] for at in range(n)), strict=False)) for words in (first, second))
    return _f_measure((ours & theirs).total(), ours.total(), theirs.total())


def _longest_common(first: Sequence[str], second: Sequence[str]) -> int:
    """The length of the longest common subsequence."""
    above = [0] * (len(second) + 1)
    for word in first:
        row = [0]
        for at, other in enumerate(second):
            row.append(above[at] + 1 if word == other else max(above[at + 1], row[at]))
        above = row
    return above[-1]
