#!/bin/bash
# From the checkout, with the data tokenized as the YAML file says: sbatch configs/slurm/gpt2-run-clm.sbatch [FLAGS]
#SBATCH --job-name=gpt2-run-clm --time=20:00:00
#SBATCH --nodes=1 --ntasks-per-node=8 --gpus-per-node=8
#SBATCH --signal=B:USR1@300 --requeue --open-mode=append
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-1800}  # Seconds to save, under torchrun.
exec megalm requeue srun --kill-on-bad-exit \
    megalm pretrain --config configs/gpt2-run-clm.yaml "$@"
