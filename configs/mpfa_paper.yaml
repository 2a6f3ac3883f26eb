# MPFA with the settings and the protocol of its paper.
#   dytag train configs/mpfa_paper.yaml data.path=DATASET
protocol: published
model:
  name: mpfa
  dim: 172
  heads: 2
  neighbors: 10
  dropout: 0.1
train:
  batch_size: 200
  lr: 1.0e-4
  epochs: 50
  patience: 5
