#!/bin/bash
# SFT, reward and PPO, for four seeds. From the checkout: [SIZE=1b|2.8b|6.9b] sbatch configs/slurm/tldr.sbatch [FLAGS]
#SBATCH --job-name=tldr --time=20:00:00
#SBATCH --nodes=1 --ntasks-per-node=8 --gpus-per-node=8
#SBATCH --signal=B:USR1@300 --requeue --open-mode=append
#SBATCH --array=0-3
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-1800}  # Seconds to save, under torchrun.
set -eu
seeds=(44413 55513 66613 77713)
seed=${seeds[SLURM_ARRAY_TASK_ID]}
size=${SIZE:-6.9b}
out=runs/tldr-$size/seed-$seed

# After a requeue, the stages that have finished exit at once. A stage that stops early ends the script.
warned=
stage() {
    # Slurm sends its time-limit signal only once. If a stage finished after it, requeue before starting the next.
    if [ -n "$warned" ]; then
        scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"  # One task's SLURM_JOB_ID names the whole array.
        exit 75
    fi
    megalm requeue srun --kill-on-bad-exit megalm "$@" --seed "$seed" --save "$out/$1" --export-to "$out/$1-model" &
    trap "warned=1; kill -USR1 $!" USR1
    trap "kill -TERM $!" TERM
    # A trapped signal interrupts the first wait while the ranks are still saving a checkpoint, so wait again.
    wait $! || wait $!
}
stage sft --config configs/tldr-sft.yaml --init-from "EleutherAI/pythia-$size-deduped" --zero-stage 2 "$@"
stage reward --config configs/tldr-reward.yaml --init-from "$out/sft-model" --zero-stage 2 "$@"
stage ppo --config "configs/tldr-ppo-$size.yaml" --init-from "$out/sft-model" --reward-model "$out/reward-model" \
    --samples-dir "$out/ppo/samples" "$@"
