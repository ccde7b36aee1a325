"""The RLHF demo's world: requests for a few words on a topic, careless answers, and the rule that ranks answers."""

import itertools
import random
from typing import Any

TOPICS = {
    "animals": ("dog", "cat", "horse", "bird", "fish", "bear"),
    "foods": ("bread", "rice", "cheese", "soup", "cake", "milk"),
    "colors": ("red", "blue", "green", "yellow", "black", "white"),
    "places": ("city", "park", "school", "beach", "farm", "river"),
}
WORDS = [word for words in TOPICS.values() for word in words]
NAMES = ("Ann", "Ben", "Carl", "Dan", "Eve", "Fred", "Grace", "Henry", "Ivan", "Jane", "Kim", "Leo", "Mary", "Nick")
OPENINGS = ("Tell", "Give", "Show", "Send", "Teach", "Write")
AMOUNTS = ("some", "a few", "several")
CARE = 0.3  # The chance that an answer's word is chosen for the topic, and not from all words.
HELD_OUT, ANSWERS, PAIRS = 128, 4000, 8000


def true_score(prompt: str, completion: str) -> float:
    """The share of the answer's words that are on the topic. No model is shown this, only which of two is better."""
    words, wanted = completion.split(), _topic_words(prompt)
    return sum(word in wanted for word in words) / max(1, len(words))


def make_rows(seed: int) -> dict[str, list[dict[str, Any]]]:
    """By file name. No other file has a prompt of `held-out`."""
    rng = random.Random(seed)
    prompts = [" ".join(parts) + ":" for parts in itertools.product(OPENINGS, NAMES, AMOUNTS, TOPICS)]
    rng.shuffle(prompts)
    held_out, seen = prompts[:HELD_OUT], prompts[HELD_OUT:]
    answers = [{"prompt": prompt, "completion": _answer(prompt, rng)} for prompt in rng.choices(seen, k=ANSWERS)]
    return {
        "text": [{"text": row["prompt"] + row["completion"]} for row in answers],
        "answers": answers,
        "pairs": [_pair(prompt, rng) for prompt in rng.choices(seen, k=PAIRS)],
        "prompts": [{"prompt": prompt} for prompt in seen],
        "held-out": [{"prompt": prompt} for prompt in held_out],
    }


def _topic_words(prompt: str) -> tuple[str, ...]:
    return TOPICS[prompt.split()[-1].rstrip(":")]


def _answer(prompt: str, rng: random.Random) -> str:
    pools = (_topic_words(prompt) if rng.random() < CARE else WORDS for _ in range(rng.randint(3, 5)))
    return "".join(f" {rng.choice(pool)}" for pool in pools)


def _pair(prompt: str, rng: random.Random) -> dict[str, str]:
    while True:
        worse, better = sorted((_answer(prompt, rng) for _ in range(2)), key=lambda answer: true_score(prompt, answer))
        if true_score(prompt, worse) < true_score(prompt, better):
            return {"prompt": prompt, "chosen": better, "rejected": worse}
