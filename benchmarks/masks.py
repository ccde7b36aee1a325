"""What document masks and prefixes cost beside a plain causal step."""

from dataclasses import replace

from benchmarks.compare import Side, race, speedup, table
from benchmarks.workloads import GPT2, LLAMA, megalm_steps, saved

# Every position is scored, so no mask gains by skipping the head.
MASKS = ("--reset-attention-mask --reset-position-ids", "--prefix-lm", "--prefix-lm --reset-attention-mask")
WORKLOADS = ((LLAMA, ""), (replace(GPT2, name="GPT-2 with dropout"), "--attention-dropout 0.1 --hidden-dropout 0.1"))


def run(repeats: int = 3) -> str:
    rows = []
    for workload, flags in WORKLOADS:
        with saved(workload) as folder:
            packed = replace(workload, document=300)
            causal, *masked = race(
                [Side(f"megalm `{m}`", megalm_steps, (packed, folder, f"{flags} {m}")) for m in ("", *MASKS)],
                repeats,
                None,
            )
        rows += [[workload.name, side.name, speedup(causal, side)] for side in masked]
    return table(["Model", "Mask", "Step time over causal"], rows)


if __name__ == "__main__":
    print(run())
