# The SFT stage of TL;DR summarisation (Huang et al., 2024): 911 steps on eight GPUs.
#   megalm sft --config configs/tldr-sft.yaml --dp 8
# For the other sizes, add --init-from EleutherAI/pythia-2.8b-deduped or pythia-6.9b-deduped.
init-from: EleutherAI/pythia-1b-deduped
hidden-dropout: 0
attention-dropout: 0

train-data: vwxyzjn/summarize_from_feedback_tldr_3_filtered_oai_preprocessing_1706381144@train
eval-data: vwxyzjn/summarize_from_feedback_tldr_3_filtered_oai_preprocessing_1706381144@validation
token-column: query_reference_response_token
pad-token-id: 50277
loss-on: all
seq-length: 565  # 512 for the prompt, and 53 for a sampled summary.
prompt-column: query_token
eval-new-tokens: 53
eval-temperature: 0.01

epochs: 1
global-batch-size: 128
seed: 44413
lr: 3e-6
lr-decay-style: cosine
adam-eps: 1e-5
weight-decay: 0.01
weight-decay-on: all
clip-grad: 0

save: runs/tldr-sft
save-interval: 200
keep-last: 1
export-to: models/tldr-sft
