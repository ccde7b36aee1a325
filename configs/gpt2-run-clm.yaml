# BigScience's small GPT-2 on OpenWebText: 7.9B tokens in 15,000 steps, on eight GPUs.
#   megalm preprocess --input Skylion007/openwebtext --tokenizer-model openai-community/gpt2 --output-prefix data/owt
#   megalm pretrain --config configs/gpt2-run-clm.yaml --dp 8
arch: gpt2
num-layers: 3
hidden-size: 128
num-attention-heads: 8
ffn-hidden-size: 128
max-position-embeddings: 1024

data-path: data/owt_text_document
split: 95,5
seq-length: 1024

train-iters: 15000
global-batch-size: 512
micro-batch-size: 4
seed: 42
lr: 5e-5
lr-decay-style: linear
lr-lag: true  # lr-lag and lr-warmup-style reproduce DeepSpeed's WarmupDecayLR schedule.
lr-warmup-style: log
weight-decay: 0

fp16: true
initial-loss-scale: 4294967296
zero-stage: 2
offload-optimizer: true

log-interval: 100
eval-interval: 10000
eval-iters: 1000  # All of the validation data.
tensorboard-dir: runs/gpt2-run-clm/tensorboard
save: runs/gpt2-run-clm
save-interval: 10000
keep-last: 31
export-to: models/gpt2-run-clm
