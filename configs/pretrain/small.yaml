# A model of half a million parameters, for a minute on a CPU: the winner of `make bench BENCH=time_to_loss`.
# Add --data-path, preprocessed with a tokenizer of about 1,000 tokens.
arch: qwen3  # A Llama with QK-norm.
num-layers: 3
hidden-size: 96
ffn-hidden-size: 256
num-attention-heads: 3

seq-length: 128
global-batch-size: 16
train-iters: 300

optimizer: muon
lr: 8e-3
lr-warmup-iters: 15
lr-decay-style: WSD
lr-wsd-decay-iters: 180
lr-wsd-decay-style: linear
adam-beta2: 0.95
weight-decay: 0.1
