# MoMent on DTGB's icews1819. First: dytag import DTGB_FOLDER datasets/icews1819
data:
  path: datasets/icews1819
model:
  name: moment
train:
  batch_size: 512
  lr: 0.001
  lr_batch_size: 512
