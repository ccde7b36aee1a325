# The PPO stage of TL;DR summarisation (Huang et al., 2024) for Pythia 6.9B: 1,953 updates on eight GPUs.
# It follows tldr-sft.yaml, run with --init-from EleutherAI/pythia-6.9b-deduped, and tldr-reward.yaml.
#   megalm ppo --config configs/tldr-ppo-6.9b.yaml --dp 8
init-from: models/tldr-sft
reward-model: models/tldr-reward

train-data: vwxyzjn/summarize_from_feedback_tldr_3_filtered_oai_preprocessing_1706381144@train
eval-data: vwxyzjn/summarize_from_feedback_tldr_3_filtered_oai_preprocessing_1706381144@validation
token-column: query_token
pad-token-id: 50277
columns: completion=summary
seq-length: 565  # 512 prompt tokens plus max-new-tokens.
max-new-tokens: 53
temperature: 0.7

missing-eos-penalty: -1
kl-coef: 0.05
gamma: 1
gae-lambda: 0.95
clip-range: 0.2
value-clip-range: 0.2
value-coef: 0.1
ppo-epochs: 4
minibatches: 1

train-iters: 1953
global-batch-size: 512
micro-batch-size: 1
rollout-batch-size: 16
seed: 44413
lr: 3e-6
lr-decay-style: linear
adam-eps: 1e-5
weight-decay: 0.01
weight-decay-on: all
clip-grad: 0
zero-stage: 2
shard-frozen: true
offload-frozen: true

log-interval: 1
eval-interval: 100
eval-iters: 1
eval-temperature: 0.01
samples-dir: runs/tldr-ppo-6.9b/samples
save: runs/tldr-ppo-6.9b
save-interval: 100
keep-last: 1
export-to: models/tldr-ppo-6.9b
