# 1.2B parameters with a vocabulary of 128,000, on 105B tokens.
# Add --data-path, --save, --save-interval and the layout from `megalm plan`.
arch: qwen3  # A Llama with QK-norm.
num-layers: 16
hidden-size: 2048
ffn-hidden-size: 8192
num-attention-heads: 32
num-query-groups: 8
rotary-base: 500000
untie-embeddings-and-output-weights: false

seq-length: 4096
global-batch-size: 512
train-iters: 50000
reset-attention-mask: true
reset-position-ids: true
eod-mask-loss: true

optimizer: muon
lr: 8e-4
lr-warmup-iters: 1000
lr-decay-style: WSD
lr-wsd-decay-iters: 10000
lr-wsd-decay-style: linear
adam-beta2: 0.95
weight-decay: 0.1
z-loss-coeff: 1e-4

eval-iters: 10
