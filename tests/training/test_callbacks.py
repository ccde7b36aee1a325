"""The order of a step's evaluation and save, as a user's callback sees it."""

import json
from pathlib import Path

import numpy as np
import pytest

from megalm.checkpoint.run_folder import saves_in
from megalm.training.loop import Callback
from support.corpora import write_pair
from support.training import pretrain

FLAGS = (
    "--num-layers 1 --hidden-size 16 --vocab-size 64 --data-path data --split 70,30,0 --seq-length 8 --save run "
    "--global-batch-size 2 --eval-iters 1 --eval-interval 2 --log-interval 3 --data-cache-path cache "
)


class Recorder(Callback):
    """Asks for a save at step 1 and for a stop at step 4. Each evaluation records the saves before it."""

    def on_train_start(self, trainer):
        self.events = []

    def on_log(self, trainer, metrics):
        self.events.append(f"log {metrics['step']}")

    def on_step_end(self, trainer):
        trainer.save_requested = trainer.progress.step == 1

    def stop_reason(self, trainer):
        return "the recorder" if trainer.progress.step == 4 else None

    def on_evaluate(self, trainer, metrics):
        assert "eval_loss" in metrics
        trainer.checkpointer.wait()
        self.events.append(f"evaluate {metrics['step']} after {sorted(step for step, _ in saves_in(Path('run')))}")

    def on_message(self, line):
        if line.startswith(("saved", "stopped")):
            self.events.append(line)

    def close(self):
        Path("events.json").write_text(json.dumps(self.events))


@pytest.mark.parametrize(
    ("steps", "ending"),
    [
        (6, ["evaluate 4 after [1, 2, 4]", "saved step 4 in run", "stopped at step 4 of 6 by the recorder"]),
        (4, ["log 4", "evaluate 4 after [1, 2, 4]", "saved step 4 in run"]),
    ],
)
def test_a_step_is_evaluated_before_its_save_unless_the_run_is_leaving(tmp_path, monkeypatch, steps, ending):
    monkeypatch.chdir(tmp_path)
    write_pair(Path("data"), np.random.default_rng(0).integers(0, 64, (20, 12)).tolist())
    pretrain(f"{FLAGS} --train-iters {steps} --save-interval 2", callbacks=[Recorder()])
    assert json.loads(Path("events.json").read_text()) == ["evaluate 2 after [1]", "log 3", *ending]
