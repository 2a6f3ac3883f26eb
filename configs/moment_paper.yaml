# MoMent at the size and with the settings of its paper, in the causal form.
#   dytag train configs/moment_paper.yaml data.path=DATASET
data:
  encoder: google-bert/bert-base-uncased
  pooling: pooler
  max_tokens: 512
model:
  name: moment
  dim: 768
  token_dim: 128
  hidden: 512
  heads: 2
  neighbors: 20
  dropout: 0.1
  alpha: 0.2
train:
  batch_size: 512
  lr: 1.0e-5
  epochs: 50
  patience: 5
