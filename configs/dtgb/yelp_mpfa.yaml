# MPFA on DTGB's yelp, with a batch large enough for eight GPUs (cluster.workers=8).
# First: dytag import DTGB_FOLDER datasets/yelp
data:
  path: datasets/yelp
model:
  name: mpfa
  window: 8192  # no batch crosses a window; a shorter one keeps memory fresher and makes steps smaller
train:
  batch_size: 8192
  lr: 0.0003
  lr_batch_size: 200  # the rate grows with the square root of batch_size / lr_batch_size
  warmup_steps: 200
eval:
  batch_size: 8192
  max_events: 200000  # between epochs; the final figures use every event
