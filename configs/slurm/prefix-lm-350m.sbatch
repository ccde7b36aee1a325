#!/bin/bash
# From the checkout: sbatch configs/slurm/prefix-lm-350m.sbatch --data-path PREFIX [FLAGS]
#SBATCH --job-name=prefix-lm-350m --time=20:00:00
#SBATCH --nodes=4 --ntasks-per-node=4 --gpus-per-node=4
#SBATCH --signal=B:USR1@300 --requeue --open-mode=append
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-1800}  # Seconds to save, under torchrun.
exec megalm requeue srun --kill-on-bad-exit \
    megalm pretrain --config configs/prefix-lm-350m.yaml "$@"
