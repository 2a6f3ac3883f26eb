# MoMent on DTGB's stack_elec. First: dytag import DTGB_FOLDER datasets/stack_elec
data:
  path: datasets/stack_elec
model:
  name: moment
train:
  batch_size: 512
  lr: 0.001
  lr_batch_size: 512
