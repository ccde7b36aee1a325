# BigScience's 350M prefix language model: 150B tokens in 152,972 steps, on 16 GPUs.
# Add --data-path, of text tokenized with GPT-2's tokenizer and --append-eod.
arch: gpt2
num-layers: 24
hidden-size: 1024
num-attention-heads: 16
ffn-hidden-size: 4096
max-position-embeddings: 2048

seq-length: 2048
split: 949,50,1
prefix-lm: true
loss-on-targets-only: true

train-samples: 73_242_187
global-batch-size: 512
rampup-batch-size: 32 32 2_000_000
micro-batch-size: 8
lr: 3e-4
min-lr: 1e-5
lr-decay-style: cosine
lr-warmup-samples: 183_105
lr-decay-samples: 73_242_187
weight-decay: 0.1

fp16: true  # The original ran on V100s. On later GPUs, delete this and the two loss-scale lines to use bf16.
initial-loss-scale: 4096
loss-scale-window: 500

tp: 4
zero-stage: 1
checkpoint-activations: true

log-interval: 200
eval-interval: 1000
eval-iters: 100
tensorboard-dir: runs/prefix-lm-350m/tensorboard
save: runs/prefix-lm-350m
save-interval: 1500
export-to: models/prefix-lm-350m
