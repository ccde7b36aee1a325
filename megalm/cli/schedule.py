"""`megalm schedule`: draws a pipeline schedule as a timeline."""

from dataclasses import dataclass

from megalm.config.flags import flag
from megalm.config.settings import ScheduleName
from megalm.distributed.pipeline.schedules import BACKWARD, FORWARD, WEIGHTS, schedule
from megalm.distributed.pipeline.simulator import Timeline, simulate
from megalm.errors import UserError
from megalm.limits import SCHEDULE_PASSES

LETTERS = {FORWARD: "F", BACKWARD: "B", WEIGHTS: "W"}


@dataclass(frozen=True)
class ScheduleFlags:
    """Schedule."""

    pp: int = flag(4, "pipeline-parallel size", aliases=("pipeline-model-parallel-size",), least=1)
    micro_batches: int = flag(8, "micro-batches per step on each DP rank", aliases=("num-micro-batches",), least=1)
    pipeline_schedule: ScheduleName = flag("1f1b", "the pipeline schedule to draw")
    pipeline_chunks: int | None = flag(None, "virtual stages per PP rank when interleaved (default: 2)", least=2)


def main(flags: ScheduleFlags) -> None:
    """Draws a pipeline schedule with equal stages and instant transfers."""
    interleaved = flags.pipeline_schedule == "interleaved"
    if flags.pipeline_chunks and not interleaved:
        raise UserError("--pipeline-chunks needs --pipeline-schedule interleaved.")
    if flags.pipeline_schedule != "1f1b" and flags.pp == 1:
        raise UserError(f"--pipeline-schedule {flags.pipeline_schedule} needs a pipeline. Use --pp 2 or more.")
    chunks = flags.pipeline_chunks or (2 if interleaved else 1)
    if flags.pp * chunks * flags.micro_batches > SCHEDULE_PASSES:
        raise UserError(f"that is too much to draw. Make stages x --micro-batches at most {SCHEDULE_PASSES:,}.")
    timeline = simulate(schedule(flags.pipeline_schedule, flags.pp, flags.micro_batches, chunks))
    print(_draw(timeline, chunks, len(str(flags.micro_batches - 1))))
    legend = "F forward, B backward, W weight gradients, then the micro-batch"
    print(f"{legend}; lower case: every other chunk" if interleaved else legend)
    idle = f"{timeline.idle:g} of {timeline.length:g} forward passes of a rank"
    print(f"bubble: {timeline.bubble:.1%} of the step ({idle})")
    print(f"activations held: at most {max(timeline.peaks) / chunks:g} micro-batches on a rank")


def _draw(timeline: Timeline, chunks: int, digits: int) -> str:
    scale = chunks * (digits + 2)  # Characters for one forward pass of a rank.
    pp = len(timeline.spans)
    lines = []
    for rank, spans in enumerate(timeline.spans):
        line = ""
        for action, start, end in spans:
            label = f"{LETTERS[action.kind]}{action.micro_batch}"
            label = label.lower() if action.stage // pp % 2 else label
            line = line.ljust(round(start * scale), ".") + label.ljust(round((end - start) * scale) - 1, "-") + " "
        lines.append(f"rank {rank:<{len(str(pp - 1))}} | {line.ljust(round(timeline.length * scale), '.')}")
    return "\n".join(lines)
