# 124M parameters with a vocabulary of 50,000, on 10B tokens.
# Add --data-path, --save, --save-interval and the layout from `megalm plan`.
arch: qwen3  # A Llama with QK-norm.
num-layers: 12
hidden-size: 768
ffn-hidden-size: 2048
num-attention-heads: 12
num-query-groups: 12
rotary-base: 10000
untie-embeddings-and-output-weights: false

seq-length: 2048
global-batch-size: 256
train-iters: 20000
reset-attention-mask: true
reset-position-ids: true
eod-mask-loss: true

optimizer: muon
lr: 2e-3
lr-warmup-iters: 400
lr-decay-style: WSD
lr-wsd-decay-iters: 6000
lr-wsd-decay-style: linear
adam-beta2: 0.95
weight-decay: 0.1
z-loss-coeff: 1e-4

eval-iters: 10
