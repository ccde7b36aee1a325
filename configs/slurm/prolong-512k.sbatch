#!/bin/bash
# From the checkout, after prolong-64k.yaml: sbatch [--nodes 2, 4, 8 or 16] configs/slurm/prolong-512k.sbatch [FLAGS]
#SBATCH --job-name=prolong-512k --time=20:00:00
#SBATCH --nodes=1 --ntasks-per-node=8 --gpus-per-node=8
#SBATCH --signal=B:USR1@300 --requeue --open-mode=append
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-1800}  # Seconds to save, under torchrun.
data=${DATASET:-datasets/long-context-524288}
exec megalm requeue srun --kill-on-bad-exit \
    megalm pretrain --config configs/prolong-512k.yaml --data-path \
    0.15 "$data/thestackv1_concat_by_repo-524288" 0.15 "$data/thestackv1_concat_by_repo-65536" \
    0.05 "$data/book-524288" 0.25 "$data/book-65536" 0.1 "$data/fineweb-edu" 0.1 "$data/fineweb-2023-50" \
    0.04 "$data/stackexchange" 0.04 "$data/dolmawiki" 0.03 "$data/tuluv2" 0.03 "$data/arxiv" \
    0.03 "$data/openwebmath" 0.03 "$data/textbooks" "$@"
