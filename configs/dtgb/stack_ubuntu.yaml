# MoMent on DTGB's stack_ubuntu, with a batch large enough for eight GPUs (cluster.workers=8).
# First: dytag import DTGB_FOLDER datasets/stack_ubuntu
data:
  path: datasets/stack_ubuntu
model:
  name: moment
train:
  batch_size: 4096
  lr: 0.001
  lr_batch_size: 512  # the rate grows with the square root of batch_size / lr_batch_size
  warmup_steps: 100
eval:
  batch_size: 4096
