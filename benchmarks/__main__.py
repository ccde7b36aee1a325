"""`python -m benchmarks [NAME ...]`: runs the benchmarks one after another. Run nothing else meanwhile."""

import subprocess
import sys
import time

NAMES = (
    "steps",
    "time_to_loss",
    "host",
    "start_up",
    "parallel",
    "overlap",
    "experts",
    "loss",
    "masks",
    "saving",
    "long_context",
    "cp_balance",
    "window",
    "preprocess",
    "data",
    "zero",
    "sft",
    "lora",
    "reward",
    "dpo",
    "generate",
    "ppo",
    "grpo",
    "evaluate",
    "diagnostics",
    "plan",
)


def main(names: list[str]) -> int:
    if unknown := [name for name in names if name not in NAMES]:
        print(f"error: there is no benchmark {unknown[0]!r}. Use {', '.join(NAMES)}.", file=sys.stderr)
        return 2
    failed = []
    for name in names or NAMES:
        print(f"\n## {name}\n", flush=True)
        start = time.monotonic()
        # A process for each, so that none inherits another's memory or threads.
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=False).returncode:
            failed.append(name)
        print(f"\n({time.monotonic() - start:.0f} s)", flush=True)
    if failed:
        print(f"error: failed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
