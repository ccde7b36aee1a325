# 8B parameters with a vocabulary of 128,000, on 1T tokens.
# Add --data-path, --save, --save-interval and the layout from `megalm plan`.
arch: qwen3  # A Llama with QK-norm.
num-layers: 32
hidden-size: 4096
ffn-hidden-size: 14336
num-attention-heads: 32
num-query-groups: 8
rotary-base: 500000
init-method-std: 0.01

seq-length: 8192
global-batch-size: 512
train-iters: 240000
reset-attention-mask: true
reset-position-ids: true
eod-mask-loss: true

lr: 3e-4
min-lr: 3e-5
lr-warmup-iters: 2000
lr-decay-style: cosine
adam-beta2: 0.95
weight-decay: 0.1
z-loss-coeff: 1e-4

eval-iters: 10
