"""`python -m benchmarks.balancing TEXT`: a sparse model under each kind of balancing, beside a dense one.

TEXT is a file of documents with at least 4 MB of text. Each run takes about 90 seconds on one core.
"""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.compare import table
from megalm.metrics.jsonl import read_metrics

RUN = (
    "--arch llama --num-layers 2 --hidden-size 64 --num-attention-heads 4 --ffn-hidden-size 128 --seq-length 64 "
    "--global-batch-size 32 --train-iters 900 --lr 5e-3 --lr-decay-style cosine --lr-warmup-iters 50 "
    "--adam-beta2 0.95 --split 95,5,0 --eval-iters 100"
)
SPARSE = "--num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 64"
MODELS = {
    "dense": "",
    "sparse, not balanced": f"{SPARSE} --moe-router-load-balancing-type none",
    "sparse, global balance loss": f"{SPARSE} --moe-aux-loss-coeff 0.01",
    "sparse, per-sequence loss": f"{SPARSE} --moe-aux-loss-coeff 0.01 --moe-router-load-balancing-type seq_aux_loss",
    "sparse, expert bias": f"{SPARSE} --moe-router-enable-expert-bias",
}


def megalm(command: str, folder: str) -> None:
    words = [sys.executable, "-m", "megalm", *shlex.split(command)]
    subprocess.run(words, cwd=folder, check=True, stdout=subprocess.DEVNULL)


def run(text: Path) -> str:
    source, rows = shlex.quote(str(text.resolve())), []
    with tempfile.TemporaryDirectory() as folder:
        megalm(f"train-tokenizer --input {source} --vocab-size 512 --output tokenizer", folder)
        megalm(f"preprocess --input {source} --tokenizer-model tokenizer --append-eod --output-prefix data", folder)
        for number, (name, flags) in enumerate(MODELS.items()):
            megalm(f"pretrain {RUN} {flags} --data-path data_text_document --metrics-file {number}.jsonl", folder)
            *_, step, evaluation = read_metrics(Path(folder, f"{number}.jsonl"))
            load = [f"{step['expert_load_max']:.2f}", step["idle_experts"]] if flags else ["", ""]
            rows.append([name, f"{evaluation['eval_loss']:.3f}", *load])
    return table(["Model", "Validation loss", "Fullest expert over the mean", "Idle experts"], rows)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print(run(Path(sys.argv[1])))
