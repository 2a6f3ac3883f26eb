# MPFA on DTGB's stack_ubuntu, with a batch large enough for eight GPUs (cluster.workers=8).
# First: dytag import DTGB_FOLDER datasets/stack_ubuntu
data:
  path: datasets/stack_ubuntu
model:
  name: mpfa
  window: 2048  # no batch crosses a window; a shorter one keeps memory fresher and makes steps smaller
train:
  batch_size: 2048
  lr: 0.0003
  lr_batch_size: 200  # the rate grows with the square root of batch_size / lr_batch_size
  warmup_steps: 100
eval:
  batch_size: 2048
