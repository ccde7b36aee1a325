# 70B parameters with a vocabulary of 128,000, on 2T tokens.
# Add --data-path, --save, --save-interval and the layout from `megalm plan`.
arch: qwen3  # A Llama with QK-norm.
num-layers: 80
hidden-size: 8192
ffn-hidden-size: 28672
num-attention-heads: 64
num-query-groups: 8
rotary-base: 500000
init-method-std: 0.007

seq-length: 8192
global-batch-size: 1024
train-iters: 240000
reset-attention-mask: true
reset-position-ids: true
eod-mask-loss: true

lr: 1.5e-4
min-lr: 1.5e-5
lr-warmup-iters: 2000
lr-decay-style: cosine
adam-beta2: 0.95
weight-decay: 0.1
z-loss-coeff: 1e-4

eval-iters: 10
