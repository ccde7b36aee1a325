"""`megalm chat` against transformers' own template and greedy decoding, from a pipe and at a terminal."""

import io
import json
import os
import pty
import select
import shlex
import shutil
import sys
import time

import pytest

from megalm.cli.main import main
from megalm.metrics.samples import printable
from megalm.tasks.chat.terminal import Terminal
from support.finetuning import write_rows
from support.generation import byte_model, their_greedy
from support.models import tiny_model
from support.ranks import run_ranks

STOPS = (1, 2)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return byte_model(tmp_path_factory.mktemp("model"))


def chat(folder, typed, flags=""):
    """The exit status and standard output."""
    streams = sys.stdin, sys.stdout
    sys.stdin = io.TextIOWrapper(io.BufferedReader(io.BytesIO(typed)))
    sys.stdout = output = io.StringIO()
    try:
        words = ["chat", "--init-from", str(folder), "--cpu", "--max-new-tokens", "4", *shlex.split(flags)]
        return main(words), output.getvalue()
    finally:
        sys.stdin, sys.stdout = streams


def their_answers(saved, messages, system=None, context=64, budget=4):
    _, model, tokenizer = saved
    opening, turns, answers = [{"role": "system", "content": system}] if system else [], [], []
    for message in messages:
        turns.append({"role": "user", "content": message})
        while True:
            prompt = tokenizer.apply_chat_template(opening + turns, add_generation_prompt=True, return_dict=False)
            if len(prompt) + budget <= context:
                break
            del turns[:2]
        answers.append(tokenizer.decode([t for t in their_greedy(model, prompt, budget, STOPS) if t not in STOPS]))
        turns.append({"role": "assistant", "content": answers[-1]})
    return "".join(printable(answer) + "\n" for answer in answers)


def test_a_conversation_follows_transformers_and_drops_its_oldest_turns(saved, capsys):
    messages = ["Hi", "é?", "two\nlines", "x", "Bye"]
    typed = "Hi\r\n\r\né?\r\ntwo\\\r\nlines\r\nx\r\nBye".encode("utf-16")
    assert chat(saved[0], typed, "--greedy --system Sure") == (0, their_answers(saved, messages, "Sure"))
    errors = capsys.readouterr().err
    assert "dropped the oldest turn, to stay within 64 tokens" in errors and "by --max-new-tokens" in errors
    assert their_answers(saved, messages, "Sure") != "".join(their_answers(saved, [each], "Sure") for each in messages)


def test_clear_and_exit(saved):
    expected = their_answers(saved, ["Hi"]) + their_answers(saved, ["x"])
    assert chat(saved[0], b"Hi\n/clear\nx\n/exit\nmore\n", "--greedy") == (0, expected)


def test_the_first_answer_is_generates_and_is_streamed_up_to_a_stop_string(saved, tmp_path, monkeypatch):
    flags = f"--init-from {saved[0]} --cpu --chat --prompt Hi --max-new-tokens 40 --output {tmp_path}/out"
    assert main(["generate", *flags.split()]) == 0
    text = json.loads((tmp_path / "out").read_text())["completion"]
    at = next(n for n in range(8, len(text)) if text[n : n + 2].isascii() and text[n] != "-")
    stop, stream, parts = text[at : at + 2], Terminal.stream, set()
    monkeypatch.setattr(Terminal, "stream", lambda self, answer: parts.add(answer) or stream(self, answer))
    answer = text.partition(stop)[0]
    assert (
        chat(saved[0], b"Hi", f"--max-new-tokens 40 --stop-strings {shlex.quote(stop)}")[1] == f"{printable(answer)}\n"
    )
    assert len(parts) > 2 and all(answer.startswith(part) for part in parts)


@pytest.mark.parametrize(
    ("ranks", "layout"), [(4, "--tp 2 --pp 2"), pytest.param(4, "--dp 2 --cp 2", marks=pytest.mark.slow)]
)
def test_the_layout_changes_nothing(saved, ranks, layout):
    typed, flags = b"Hi\nand?\nx\n", "--max-new-tokens 12 --stop-strings a e i o u"
    first, *others = run_ranks(ranks, chat, saved[0], typed, f"{flags} {layout}")
    assert first == chat(saved[0], typed, flags) and set(others) == {(0, "")}


@pytest.mark.parametrize(
    ("typed", "flags", "words"),
    [
        (b"\n \n", "", "holds no message"),
        (b"Hi\n" + b"a" * 70, "", "line 2 cannot be answered: with the template"),
        (b"caf\xe9\n", "", "not valid UTF-8"),
        (b"Hi", "--system " + "a" * 70, "no message could be answered"),
        (b"Hi", "--seq-length 65", "Use 64"),
        (b"Hi", "--prompt a", "pipe the message in"),
    ],
)
def test_what_cannot_work_is_refused(saved, capsys, typed, flags, words):
    assert chat(saved[0], typed, flags)[0] == 2 and words in capsys.readouterr().err


@pytest.mark.slow
def test_a_lora_checkpoint_answers_as_its_merged_export_does(saved, tmp_path):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": turns}] * 4)
    flags = f"--init-from {saved[0]} --train-data {rows} --data-cache-path {tmp_path}/cache --lora-rank 2 --lr 0.3 "
    flags += f"--global-batch-size 2 --train-iters 4 --cpu --save {tmp_path}/run"
    assert main(["sft", *flags.split()]) == 0
    assert main(["export", "--load", f"{tmp_path}/run", "--to-hf", f"{tmp_path}/merged"]) == 0
    folders = (saved[0], tmp_path / "run", tmp_path / "merged")
    base, adapted, merged = (chat(folder, b"Hi", "--max-new-tokens 40") for folder in folders)
    assert base != adapted == merged and adapted[0] == 0


def test_a_model_without_a_template_needs_one(saved, tmp_path, capsys):
    shutil.copytree(saved[0], tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    assert chat(tmp_path / "base", b"Hi")[0] == 2 and "Give --chat-template" in capsys.readouterr().err
    assert chat(tmp_path / "base", b"Hi", f"--chat-template {saved[0]}/chat_template.jinja") == chat(saved[0], b"Hi")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["", "--tp 2 --distributed-timeout-minutes 0.1"])
def test_at_a_terminal_ctrl_c_stops_only_the_answer_and_the_user_may_take_long(saved, tmp_path, layout):
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    model = tiny_model("llama", tmp_path, vocab_size=259, max_position_embeddings=10**5, tie_word_embeddings=False)
    model.lm_head.weight.data[:3] = model.lm_head.weight.data[90:] = 0  # It writes ASCII, and never ends.
    model.save_pretrained(tmp_path)
    flags = f"--init-from {tmp_path} --cpu --max-new-tokens 40000 --greedy {layout}"
    command = [sys.executable, "-m", "megalm", "chat", *flags.split()]
    pid, terminal = pty.fork()
    if not pid:
        os.execv(sys.executable, command)

    def read_until(wanted):
        seen = b""
        while not wanted(seen):
            assert select.select([terminal], [], [], 90)[0], seen
            seen += os.read(terminal, 4096)
        return seen.decode(errors="replace")

    try:
        assert "Ctrl-C stops an answer" in read_until(lambda seen: b">>> " in seen)
        time.sleep(12 if layout else 1)  # Longer than the timeout and the watchdog's close look.
        os.write(terminal, b"discarded\x03")
        read_until(lambda seen: b"leaves" in seen and seen.endswith(b">>> "))
        for _ in range(2):
            os.write(terminal, b"Hi\n")
            assert ">>> " not in read_until(lambda seen: len(seen) > 40)
            os.write(terminal, b"\x03")
            rest = read_until(lambda seen: seen.endswith(b">>> "))
            assert "cut off" not in rest and "Traceback" not in rest
        os.write(terminal, b"\x04")
        assert os.waitpid(pid, 0)[1] == 0
    finally:
        os.close(terminal)  # Hangs up on a command that is still running.
