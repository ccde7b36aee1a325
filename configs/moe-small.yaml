# A sparse model of 1.0B parameters, 0.2B of them active, on 10B tokens. Add --data-path, --save and --ep.
arch: qwen3_moe
num-layers: 12
hidden-size: 1024
num-attention-heads: 16
num-query-groups: 4
untie-embeddings-and-output-weights: false

num-experts: 32
moe-router-topk: 4
moe-ffn-hidden-size: 768
moe-aux-loss-coeff: 0.01
moe-z-loss-coeff: 0.001

seq-length: 2048
global-batch-size: 256
train-iters: 20000
lr: 6e-4
min-lr: 6e-5
lr-decay-style: cosine
lr-warmup-iters: 500
adam-beta2: 0.95
weight-decay: 0.1
eval-iters: 10
