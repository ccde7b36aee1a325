# GPT-2's smallest size from scratch, on 10B tokens. Add --data-path, --save and parallel sizes such as --dp.
arch: gpt2
num-layers: 12
hidden-size: 768
num-attention-heads: 12
hidden-dropout: 0
attention-dropout: 0

seq-length: 1024
global-batch-size: 512
train-iters: 20000
lr: 6e-4
min-lr: 6e-5
lr-decay-style: cosine
lr-warmup-iters: 700
adam-beta2: 0.95
weight-decay: 0.1
eval-iters: 10
