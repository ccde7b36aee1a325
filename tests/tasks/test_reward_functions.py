"""Reward functions written for `megalm ppo` and for TRL, their results, and their time limit."""

import asyncio
import functools
import json
import re
import signal
import sys
import time

import numpy as np
import pytest
import torch

from megalm.errors import UserError
from megalm.plugins.load import load
from megalm.tasks.rl.rewards.calling import Inputs, call
from megalm.tasks.rl.rewards.functions import RewardFunctions, checked_scores

CHAT = [{"role": "user", "content": "q"}]
EXTRAS = {"completion_ids": [[1, 2], [3]], "trainer_state": "state"}
TEXTS = Inputs(["p", "q"], ["a<s>", "bc"], ["a", "bc"], {"answer": [1, 2]}, EXTRAS)
CHATS = TEXTS._replace(prompts=[CHAT, CHAT])
MESSAGES = [[{"role": "assistant", "content": text}] for text in ("a", "bc")]
either_command = pytest.mark.parametrize("prefer_trl", [False, True])


def scores_of(*functions, inputs=TEXTS, seconds=10):
    runner = RewardFunctions([], seconds / 60, prefer_trl=True)
    runner.names, runner.functions = [f"f{number}" for number in range(len(functions))], functions
    return runner(inputs)


@either_command
def test_a_signature_that_only_trl_calls_gets_trls_arguments(prefer_trl):
    everything = {"prompts": CHATS.prompts, "answer": [1, 2], **EXTRAS}
    assert call(lambda completions, **rest: (completions, rest), CHATS, prefer_trl) == (MESSAGES, everything)
    assert call(lambda **rest: rest, CHATS, prefer_trl) == everything | {"completions": MESSAGES}
    assert call(lambda answer, completions: (answer, completions), TEXTS, prefer_trl) == ([1, 2], ["a", "bc"])
    assert call(lambda prompts, completions, completion_ids, **_: completions, CHATS, prefer_trl) == MESSAGES
    assert call(functools.partial(lambda scale, completion_ids, **_: scale, 3), TEXTS, prefer_trl) == 3


@either_command
def test_a_signature_that_only_ppo_calls_gets_texts_and_columns(prefer_trl):
    found = call(lambda queries, texts, **columns: (queries, texts, columns), CHATS, prefer_trl)
    assert found == (CHATS.prompts, ["a<s>", "bc"], {"answer": [1, 2]})


def test_a_signature_that_fits_both_gets_its_commands_arguments():
    def function(prompts, completions, **rest):
        return completions, rest

    assert call(function, TEXTS, prefer_trl=False) == (["a<s>", "bc"], {"answer": [1, 2]})
    assert call(function, TEXTS, prefer_trl=True) == (["a", "bc"], {"answer": [1, 2], **EXTRAS})


def test_grpo_calls_a_function_by_keyword_if_a_decorator_hides_its_signature():
    def function(completions, prompts, answer, **_):
        return [chat[0]["content"] for chat in completions], prompts, answer

    found = call(lambda *args, **kwargs: function(*args, **kwargs), CHATS, prefer_trl=True)
    assert found == (["a", "bc"], CHATS.prompts, [1, 2])
    assert call(lambda *args, **_: args, TEXTS, prefer_trl=False) == (TEXTS.prompts, TEXTS.texts)


def test_a_function_that_loops_over_a_texts_messages_is_told_how_to_get_them():
    def loops(prompts, completions, **_):
        return [sum(len(message["content"]) for message in chat) for chat in completions]

    with pytest.raises(UserError, match="needs a parameter `completion_ids`"):
        scores_of(loops, inputs=CHATS)
    advised = scores_of(lambda prompts, completions, completion_ids: loops(prompts, completions), inputs=CHATS)
    assert advised.tolist() == [[1], [2]]


def test_a_column_outranks_trls_argument_of_the_same_name():
    inputs = CHATS._replace(columns={"trainer_state": [5, 6]})
    found = call(lambda prompts, completions, trainer_state: (completions, trainer_state), inputs, False)
    assert found == (["a<s>", "bc"], [5, 6])


@either_command
def test_a_chats_completion_works_as_text_and_as_messages(prefer_trl):
    inputs = CHATS._replace(texts=["", "bc"], plain_texts=["", "bc"])
    empty, text = call(lambda prompts, completions, **_: completions, inputs, prefer_trl)
    assert (len(text), text[0], text[-1], text[1:], list(text), "a" + text) == (2, "b", "c", "c", ["b", "c"], "abc")
    assert json.dumps(text) == '"bc"' and re.fullmatch("b.", text) and text[0].isalpha()
    assert (text[0]["content"], text[-1].get("role"), empty[0]["content"]) == ("bc", "assistant", "")
    assert CHAT + text == CHAT + MESSAGES[1]


@pytest.mark.peers
def test_trls_own_functions():
    rewards = pytest.importorskip("trl.rewards")
    inputs = CHATS._replace(plain_texts=["<think>\nso\n</think>\n4", "4"])
    functions = rewards.think_format_reward, rewards.get_soft_overlong_punishment(2, 1)
    assert scores_of(*functions, inputs=inputs).tolist() == [[1, -1], [0, 0]]


def test_async_functions_run_together_and_none_is_no_score():
    met = asyncio.Event()

    async def waits(completions, **_):
        await met.wait()
        return np.array([1, 2])

    async def releases(completions, answer, **_):
        met.set()
        return [None, answer[1]]

    def spoils(completions, answer, **_):
        answer.clear()
        return map(len, completions)

    np.testing.assert_equal(scores_of(waits, spoils, releases), [[1, 1, np.nan], [2, 2, 2]])


@pytest.mark.parametrize("result", [None, 1.0, "12", [1.0], [1.0, "2"], [1, 10**400], [1, float("nan")], [[1], [2]]])
def test_a_wrong_return_is_refused(result):
    with pytest.raises(UserError, match="must"):
        checked_scores("f", result, "cd")
    assert checked_scores("f", [torch.tensor(1.5), True], "cd") == [1.5, 1.0]


def sleeps(**_):
    try:
        time.sleep(100)
    except Exception:
        return [0, 0]


def backtracks(**_):
    re.match("(a+)+$", "a" * 100 + "b")


async def awaits(**_):
    await asyncio.sleep(100)


def swallows(**_):
    try:
        time.sleep(100)
    except BaseException:
        return [0, 0]


@pytest.mark.parametrize("function", [sleeps, backtracks, awaits, swallows])
def test_a_hung_function_is_interrupted(function):
    before = signal.getsignal(signal.SIGVTALRM)
    with pytest.raises(UserError, match=r"f0 was still running.* raise --reward-timeout-minutes"):
        scores_of(function, seconds=0.05)
    assert signal.getsignal(signal.SIGVTALRM) == before and signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)


def test_a_file_that_another_module_hides_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "json.py").write_text("def dumps(): pass")
    with pytest.raises(UserError, match="Rename the file"):
        load("--reward-function", f"{tmp_path}/json.py:dumps")
