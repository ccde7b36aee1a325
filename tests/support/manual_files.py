"""Small stand-ins for the files and hub models that the manual names. A local folder wins over a hub name."""

import json
import random
import shutil

import zstandard

from megalm.cli.main import main
from support.corpora import counting, write_mds
from support.finetuning import END, WORDS, byte_tokenizer, write_rows
from support.manual import ROOT
from support.models import tiny_model
from support.preferences import CLASSIFIER

LANGUAGE_MODELS = (
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "EleutherAI/pythia-1b",
    "EleutherAI/pythia-1b-deduped",
    "meta-llama/Meta-Llama-3-8B-Instruct",
    "runs/demo/checkpoints",
)
# What a page takes from the pages before it, and what is copied there.
EARLIER = {
    "generation.md": {"runs/sft": "language-model"},
    "grpo.md": {"models/sft": "language-model"},
    "ppo.md": {"models/sft": "language-model", "models/reward": "reward-model"},
}
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}" + END + "{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def write_stand_ins(folder):
    generator = random.Random(0)

    def text(words=40):
        return " ".join(generator.choices(WORDS, k=words))

    def documents(count):
        return [{"text": text()} for _ in range(count)]

    def judged():
        chance = generator.choice([0.0, 0.1, 0.9, 1.0])
        return [[-100, chance], [1 - chance, -100]]

    for name, head in {"language-model": {}, "reward-model": dict(auto=CLASSIFIER, num_labels=1)}.items():
        tiny_model("llama", folder / name, vocab_size=320, eos_token_id=0, max_position_embeddings=512, **head)
        byte_tokenizer(folder / name, (END, "<|pad|>"), chat_template=TEMPLATE)
    for name in LANGUAGE_MODELS:
        shutil.copytree(folder / "language-model", folder / name)
    for name in ("configs", "examples"):
        shutil.copytree(ROOT / name, folder / name)

    chat = [{"role": "user", "content": text(3)}, {"role": "assistant", "content": text(3)}]
    files = {
        "my.jsonl": documents(200),
        "raw/code/0.jsonl": documents(200),
        **{f"raw/web/{number}.jsonl.zst": documents(4) for number in range(64)},
        "corpus/0.jsonl.zst": documents(100),
        "chats.jsonl": [{"messages": chat}] * 32,
        "quiz.jsonl": [{"prompt": text(3), "choices": [" the", " of and"], "answer": 1}] * 4,
        "prompts.jsonl": [{"prompt": text(3)} for _ in range(50)],
        "questions.jsonl": [{"prompt": f"{number} + 1 =", "answer": number + 1} for number in range(50)],
        "pairs.jsonl": [dict(prompt=text(3), chosen=text(3), rejected=text(4), topic="sums") for _ in range(80)],
        "judgments.jsonl": [dict(texts=[text(5), text(5)], style=judged(), facts=judged()) for _ in range(80)],
        "tldr.jsonl": [{"query_reference_response_token": [1, 1, 5 + row, 6, 7, 0]} for row in range(8)],
        "graded.jsonl": [dict(text=text(5), value=generator.random()) for _ in range(64)],
        **{
            f"runs/{run}/metrics.jsonl": [{"step": step, "loss": 5 / step, "version": 1} for step in (1, 2)]
            for run in ("small", "large")
        },
    }
    for name, rows in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        path = write_rows(folder / name, rows)
        if path.suffix == ".zst":
            path.write_bytes(zstandard.compress(path.read_bytes()))

    for name in ("long-64k", "long-512k", "long-1m", "short", "web", "math"):
        first = len(name)  # Sources are known by their content, so no two may be the same.
        rows = [{"input_ids": ids, "indices": [[0, len(ids)]]} for ids in counting(12, first, longest=20, eod=True)]
        write_mds(folder / name, rows)
    corpus = ["--input", folder / "my.jsonl", "--output-prefix", folder / "corpus", "--append-eod", "--workers", 1]
    assert main(["preprocess", *map(str, corpus), "--tokenizer-model", str(folder / "language-model")]) == 0
    recipe = {"model-config": "language-model", "data-path": "corpus_text_document", "seq-length": 32, "train-iters": 2}
    (folder / "llama.yaml").write_text(json.dumps(recipe))


def copy_for(page, stand_ins, folder):
    shutil.copytree(stand_ins, folder, dirs_exist_ok=True)
    for name, source in EARLIER.get(page.name, {}).items():
        shutil.copytree(folder / source, folder / name)
