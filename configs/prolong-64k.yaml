# ProLong's first stage: Llama-3-8B continued for 21B tokens of 65,536-token sequences. See docs/long-context.md.
# Add --data-path WEIGHT MDS_FOLDER ... and parallel sizes for at least 8 GPUs.
init-from: meta-llama/Meta-Llama-3-8B-Instruct
rotary-base: 8000000
save: runs/prolong-64k
save-interval: 125
keep-last: 2

seq-length: 65536
reset-attention-mask: true
eod-mask-loss: true
split: 1

global-batch-size: 64
micro-batch-size: 1
train-iters: 5000
eval-iters: 0
lr: 1e-5
min-lr: 1e-6
lr-decay-style: cosine
lr-warmup-iters: 500
adam-beta2: 0.95
weight-decay: 0.1
weight-decay-on: all
seed: 42

zero-stage: 3
checkpoint-activations: true
mlp-tiles: 8
logit-block-size: 2048
