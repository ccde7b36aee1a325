arch: llama
num_layers: 4
vocab-size: 1000
seq-length: 64
train-iters: 9
lr: 1e-4
sequence-parallel: true
rampup-batch-size: 8 8 64
