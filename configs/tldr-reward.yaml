# The reward stage of TL;DR summarisation (Huang et al., 2024): 1,450 steps on eight GPUs, after tldr-sft.yaml.
#   megalm reward --config configs/tldr-reward.yaml --dp 8
init-from: models/tldr-sft
hidden-dropout: 0
attention-dropout: 0

train-data: cleanrl/summarize_from_feedback_oai_preprocessing_1704563162@train
eval-data:
  - cleanrl/summarize_from_feedback_oai_preprocessing_1704563162@validation
  - cleanrl/summarize_from_feedback_oai_preprocessing_1704563162@validation_cnndm
reference-data: cleanrl/summarize_from_feedback_tldr_3_filtered_oai_preprocessing_1704563162@train
accuracy-by: [split, batch, extra.confidence]
pad-token-id: 50277
seq-length: 2048

epochs: 1
global-batch-size: 64
eval-interval: 2000  # Longer than the run, so it evaluates only at the end.
seed: 44413
lr: 3e-6
lr-decay-style: cosine
adam-eps: 1e-5
weight-decay: 0.01
weight-decay-on: all
clip-grad: 0

save: runs/tldr-reward
save-interval: 200
keep-last: 1
export-to: models/tldr-reward
