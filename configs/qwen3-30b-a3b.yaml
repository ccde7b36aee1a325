# The architecture of Qwen3-30B-A3B, for 32 GPUs of 80 GB, on 84B tokens. Add --data-path and --save.
# To go on from the published weights, add --init-from Qwen/Qwen3-30B-A3B and a lower --lr.
arch: qwen3_moe
num-layers: 48
hidden-size: 2048
ffn-hidden-size: 6144
num-attention-heads: 32
num-query-groups: 4
kv-channels: 128
vocab-size: 151936
max-position-embeddings: 40960
rotary-base: 1000000

num-experts: 128
moe-router-topk: 8
moe-ffn-hidden-size: 768
moe-aux-loss-coeff: 0.001

ep: 8
pp: 4
micro-batch-size: 1

seq-length: 4096
global-batch-size: 1024
train-iters: 20000
lr: 3e-4
min-lr: 3e-5
lr-decay-style: cosine
lr-warmup-iters: 500
adam-beta2: 0.95
weight-decay: 0.1
eval-iters: 4
