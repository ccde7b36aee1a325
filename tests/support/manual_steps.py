"""What becomes of each command in the manual: it is run, perhaps smaller, or it is listed with the reason why not."""

import re

STEPS = "--train-iters 2 --global-batch-size 4 --seq-length 32"
MODEL = "--num-layers 2 --hidden-size 32 --num-attention-heads 4"
PROLONG = f"{STEPS} --lr-warmup-iters 1"

# What the pages' placeholders stand for.
PLACEHOLDERS = {"FLAGS": f"--data-path corpus_text_document {STEPS}", "$SLURM_ARRAY_TASK_ID": "3"}

# The first pattern that is found in a command gives the flags to append to it. The last repeat of a flag wins.
# Commands that train have no general pattern, so that a new one is sized before it first runs.
RUN = {
    r"^cat > ": "",
    r"^megalm (data inspect|export|plan|plot|schedule|train-tokenizer|verify) ": "",
    r"--print-config": "",
    r"^megalm submit (?!.*runs/try)": "--dry-run",
    r"^megalm preprocess ": "--workers 1",
    r"^megalm eval .*--eval-choices": "",
    r"^megalm custom ": "",
    r"^megalm pretrain .*runs/tutorial": "--train-iters 20 --lr-warmup-iters 1 --lr-wsd-decay-iters 5 --eval-iters 1",
    r"^megalm pretrain --config runs/a ": "--load runs/a/step-1",
    r"^megalm pretrain --config runs/base --load": "--load runs/base/step-1 --train-iters 3 --lr-wsd-decay-iters 2",
    r"^megalm pretrain --config runs/base": "",
    r"^megalm score ": "--dp 2",
    r"^megalm data select ": "--token-budget 2000",
    r"^megalm generate .*--dp": "--max-new-tokens 4 --dp 2",
    r"(^|\| )megalm chat ": "--max-new-tokens 8",
    r"^megalm generate ": "--max-new-tokens 8",
    r"^megalm pretrain .*--data-path my_": f"{MODEL} {STEPS}",
    r"^megalm pretrain .*--data-path data/web_": f"{MODEL} {STEPS}",
    r"^megalm pretrain --model-config ": STEPS,
    r"^megalm pretrain FLAGS --save ": f"{MODEL} --save-interval 1",
    r"^megalm pretrain FLAGS --load ": "--load runs/a/step-00000001",
    r"^megalm pretrain FLAGS --init-from ": "",
    r"^megalm pretrain FLAGS --arch mixtral ": MODEL,
    r"^megalm pretrain FLAGS --dp ": f"{MODEL} --dp 2",
    r"^megalm pretrain --tp 2 --pp 2 --dp 2 ": "--dp 1 --global-batch-size 4",
    r"^megalm pretrain --dp 4 --zero-group-size ": "--global-batch-size 4",
    r"^megalm pretrain --train-iters 5 ": "--global-batch-size 4",
    r"^torchrun .*prolong-64k.yaml": f"{PROLONG} --dp 2",
    r"^torchrun .*prolong-512k.yaml": f"{PROLONG} --cp 2",
    r"^megalm sft .*chats.jsonl": "",
    r"^megalm sft --config sft.yaml": f"{STEPS} --dp 2 --train-data tldr.jsonl --pad-token-id 1",
    r"^megalm (sft|dpo|grpo) .*runs/stage": "--train-iters 2 --global-batch-size 4",
    r"^megalm (ppo|grpo) ": f"{STEPS} --max-new-tokens 4",
    r"^megalm (reward|rater|dpo) ": "",
    r"^megalm regress ": "",
}

NOT_RUN = {
    r"^megalm eval .*--eval-tasks": "it downloads data sets; tests/tasks/test_eval_harness.py runs local tasks",
    r"^make ": "it installs packages; tests/tools and tests/cli run what the targets do",
    r"^(source|pip) ": "it sets up the environment that the tests already run in",
    r"^(\S+/)?(pytest|ruff) ": "it checks the repository, as this does",
    r"^python tools/flag_reference.py": "it writes into the checkout; test_pages.py calls it",
    r"python -m benchmarks": "it is a benchmark, of minutes",
    r"scontrol|srun|tools/slurm_|^megalm submit .*runs/try": "it needs Slurm; `pytest -m slurm` starts a cluster",
    r"megalm\.compat\.\w+ FLAGS": "FLAGS is another trainer's command line; tests/compat runs those",
}


def _first(table, command):
    return next((entry for pattern, entry in table.items() if re.search(pattern, command)), None)


def appended_to(command):
    """None if it is not run."""
    return _first(RUN, command)


def why_not(command):
    return _first(NOT_RUN, command)


def filled(command):
    for placeholder, words in PLACEHOLDERS.items():
        command = command.replace(placeholder, words)
    return command
