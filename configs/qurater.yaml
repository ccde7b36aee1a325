# QuRater (Wettig et al., 2024): four criteria, two epochs, and the best step by held-out accuracy.
#   megalm rater --config configs/qurater.yaml --dp 8
# To evaluate on the test set too, add for each of its domains
#   --eval-data princeton-nlp/QuRating-GPT3.5-Judgments-Test@SPLIT ...
# and --keep-best accuracy/validation, so that test accuracy does not select the best step.
init-from: princeton-nlp/Sheared-LLaMA-1.3b

train-data: princeton-nlp/QuRating-GPT3.5-Judgments
eval-share: 0.1
label-field:
  - writing_style_average
  - required_expertise_average
  - facts_and_trivia_average
  - educational_value_average
confidence-threshold: 0.5
label-temperature: 1.0
seq-length: 2048

epochs: 2
global-batch-size: 512
micro-batch-size: 16
seed: 42
lr: 5e-5
lr-decay-style: linear
lr-warmup-fraction: 0.1
weight-decay: 0.1
weight-decay-on: all
clip-grad: 1.0

eval-interval: 200
keep-best: accuracy
save: runs/qurater
save-interval: 200
keep-last: 1
export-to: models/qurater
