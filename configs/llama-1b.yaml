# A Llama of 1.2B parameters from scratch, on 21B tokens. Add --data-path, --save and parallel sizes such as --dp.
arch: llama
num-layers: 16
hidden-size: 2048
ffn-hidden-size: 8192
num-attention-heads: 32
num-query-groups: 8
rotary-base: 500000
untie-embeddings-and-output-weights: false

seq-length: 4096
global-batch-size: 256
train-iters: 20000
lr: 4e-4
min-lr: 4e-5
lr-decay-style: cosine
lr-warmup-iters: 500
adam-beta2: 0.95
weight-decay: 0.1
eval-iters: 10
