# Extends Llama-3-8B to 1,048,576 tokens on 32 H100s, with Ulysses inside each node and ring attention across four.
# It follows ProLong's second stage, with twice the length and four times the RoPE base. These are not tuned values.
# Add --data-path WEIGHT MDS_FOLDER ..., with rows of up to 1,048,576 tokens: each row is one sample.
# More GPUs, in multiples of 32, become DP ranks.
init-from: runs/prolong-512k
init-optimizer: true
rotary-base: 512000000
save: runs/llama-8b-1m
save-interval: 25
keep-last: 2
export-to: models/llama-8b-1m

seq-length: 1048576
reset-attention-mask: true
eod-mask-loss: true
split: 1

global-batch-size: 8
micro-batch-size: 1
train-iters: 500
eval-iters: 0
lr: 5e-6
min-lr: 5e-7
lr-decay-style: cosine
lr-warmup-iters: 50
adam-beta2: 0.95
weight-decay: 0.1
weight-decay-on: all
seed: 42

cp: 32
zero-stage: 3
checkpoint-activations: true
mlp-tiles: 4
logit-block-size: 2048
