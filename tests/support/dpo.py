"""`megalm dpo` on a tiny model and a few pairs, and what TRL makes of the same."""

import numpy as np
import torch
import transformers

from megalm.data.rows.dataset import in_epochs
from megalm.data.rows.template import read_template, special_tokens_of
from megalm.tasks.dpo.config import DpoSettings
from megalm.tasks.dpo.data import RECIPE
from support.finetuning import END, WORDS, byte_tokenizer, finetune, finetune_run, write_rows
from support.models import tiny_model

CHATML = read_template("chatml")
STEPS, BATCH, SEED = 4, 4, 5
OPTIMIZER = dict(lr=3e-3, adam_eps=1e-3, weight_decay=0.1, beta=0.3)


def base_model(folder, family="llama"):
    tiny_model(family, folder, vocab_size=320, eos_token_id=0, num_hidden_layers=4)
    byte_tokenizer(folder, (END, *special_tokens_of(CHATML), "<unk>"), pad_token=END, chat_template=CHATML)


def pairs(count, seed=0, chat=False):
    """Prompts and answers of uneven lengths."""
    rng = np.random.default_rng(seed)

    def words(most):
        return "".join(f" {word}" for word in rng.choice(WORDS, rng.integers(1, most)))

    rows = [{"prompt": words(12), "chosen": words(8) + ".", "rejected": words(8) + "!"} for _ in range(count)]
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return [{key: [{"role": roles[key], "content": row[key]}] for key in row} for row in rows] if chat else rows


def flags_for(base, folder, rows):
    optimizer = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in OPTIMIZER.items())
    return (
        f"--init-from {base} --train-data {write_rows(folder / 'pairs.jsonl', rows)} --data-cache-path {folder}/cache "
        f"--global-batch-size {BATCH} --train-iters {STEPS} --seed {SEED} --log-interval 1 {optimizer} "
        "--lr-decay-style constant "
    )


def dpo_run(flags):
    return finetune_run(flags, RECIPE, DpoSettings)


def dpo(flags, save):
    """The lines of the metrics file, which a resumed run continues."""
    return finetune(f"{flags} --save {save} --metrics-file {save}.jsonl", RECIPE, DpoSettings)


def in_training_order(rows):
    return [rows[index] for index in in_epochs(range(STEPS * BATCH), len(rows), SEED)]


def trl_trainer(model, folder, rows, **options):
    """TRL's trainer after the same steps. `folder` has the tokenizer, and the model if `model` is None."""
    import datasets
    import trl

    config = trl.DPOConfig(
        output_dir=f"{folder}-trl",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        train_sampling_strategy="sequential",
        learning_rate=OPTIMIZER["lr"],
        lr_scheduler_type="constant",
        adam_epsilon=OPTIMIZER["adam_eps"],
        weight_decay=OPTIMIZER["weight_decay"],
        beta=OPTIMIZER["beta"],
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    trainer = trl.DPOTrainer(
        model or transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        args=config,
        train_dataset=datasets.Dataset.from_list(in_training_order(rows)),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
    )
    trainer.train()
    return trainer
