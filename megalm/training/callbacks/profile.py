"""--profile: writes a torch profiler trace of a few steps for each rank."""

from pathlib import Path

from torch import profiler

from megalm.files import atomic_write
from megalm.training.loop import Callback, Trainer


class Profile(Callback):
    profile: profiler.profile | None = None
    written = False

    def on_train_start(self, trainer: Trainer) -> None:
        flags = trainer.run.settings.speed
        if not flags.profile or trainer.finished:
            return
        name = f"step{trainer.first_step + flags.profile_step_start}-rank{trainer.mesh.world.rank}.json"
        path = Path(flags.profile_dir, name)

        def write(profile: profiler.profile) -> None:
            self.written = True
            try:
                with atomic_write(path) as temporary:
                    profile.export_chrome_trace(str(temporary))
                trainer.say(f"wrote a trace for each rank, such as {path}")
            except OSError as error:
                trainer.say(f"warning: cannot write {path} ({error.strerror}). Training goes on.")

        before = flags.profile_step_start - 1
        active = flags.profile_step_end - before
        schedule = profiler.schedule(wait=max(0, before - 1), warmup=min(1, before), active=active, repeat=1)
        self.profile = profiler.profile(schedule=schedule, on_trace_ready=write, record_shapes=True)
        self.profile.start()

    def on_step_end(self, trainer: Trainer) -> None:
        if self.profile:
            self.profile.step()

    def on_train_end(self, trainer: Trainer) -> None:
        if self.profile:
            self.close()  # Writes the trace of a run that ended among the profiled steps.
            if not self.written:
                start = trainer.run.settings.speed.profile_step_start
                trainer.say(f"warning: no trace was written: the run ended before --profile-step-start {start}.")

    def close(self) -> None:
        profile, self.profile = self.profile, None
        if profile:
            profile.stop()
