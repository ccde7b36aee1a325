"""Runs Python's garbage collector on all ranks at the same time. One rank's pause holds up all the others."""

import gc

from megalm.training.loop import Callback, Trainer

FULL_COLLECTION_INTERVAL = 100


class CollectGarbage(Callback):
    """Collects young objects after every step, and all objects every FULL_COLLECTION_INTERVAL steps.

    The first step, which may import and compile, still has automatic collection.
    """

    def __init__(self) -> None:
        self.automatic = gc.isenabled()
        self.frozen = False

    def on_step_end(self, trainer: Trainer) -> None:
        gc.disable()
        if trainer.progress.step % FULL_COLLECTION_INTERVAL:
            gc.collect(1)
            return
        gc.collect()
        if not self.frozen:
            gc.freeze()  # Later collections skip what lives now, which is mostly torch's modules.
            self.frozen = True

    def on_train_end(self, trainer: Trainer) -> None:
        self.close()

    def close(self) -> None:
        if self.frozen:
            gc.unfreeze()
        if self.automatic:
            gc.enable()
