# ProLong's second stage: 21B tokens of 524,288-token sequences, from the first stage's weights and optimizer state.
# Add --data-path WEIGHT MDS_FOLDER ... and parallel sizes for at least 8 GPUs.
init-from: runs/prolong-64k
init-optimizer: true
rotary-base: 128000000
save: runs/prolong-512k
save-interval: 125
keep-last: 2
export-to: models/prolong-512k

seq-length: 524288
reset-attention-mask: true
eod-mask-loss: true
split: 1

global-batch-size: 16
micro-batch-size: 1
train-iters: 2500
eval-iters: 0
lr: 5e-6
min-lr: 5e-7
lr-decay-style: cosine
lr-warmup-iters: 250
adam-beta2: 0.95
weight-decay: 0.1
weight-decay-on: all
seed: 42

cp: 8
zero-stage: 3
checkpoint-activations: true
mlp-tiles: 8
logit-block-size: 2048
