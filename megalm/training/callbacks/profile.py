"""--profile."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import profiler

from megalm.config.settings import SpeedFlags
from megalm.distributed.mesh import Mesh
from megalm.files import atomic_write


@contextmanager
def profiling(
    flags: SpeedFlags, mesh: Mesh, first_step: int, say: Callable[[str], None]
) -> Iterator[Callable[[], None]]:
    """Gives the function to call after each step."""
    if not flags.profile:
        yield lambda: None
        return
    path = Path(flags.profile_dir, f"step{first_step + flags.profile_step_start}-rank{mesh.world.rank}.json")
    written = []

    def write(profile: profiler.profile) -> None:
        with atomic_write(path) as aside:
            profile.export_chrome_trace(str(aside))
        written.append(path)
        say(f"wrote a trace for each rank, such as {path}")

    before, active = flags.profile_step_start - 1, flags.profile_step_end - flags.profile_step_start + 1
    plan = profiler.schedule(wait=max(0, before - 1), warmup=min(1, before), active=active, repeat=1)
    with profiler.profile(schedule=plan, on_trace_ready=write, record_shapes=True) as profile:
        yield profile.step
    if not written:
        say(f"warning: no trace was written: the run ended before --profile-step-start {flags.profile_step_start}.")
