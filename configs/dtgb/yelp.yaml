# MoMent on DTGB's yelp, with a batch large enough for eight GPUs (cluster.workers=8).
# First: dytag import DTGB_FOLDER datasets/yelp
data:
  path: datasets/yelp
model:
  name: moment
train:
  batch_size: 8192
  lr: 0.001
  lr_batch_size: 512  # the rate grows with the square root of batch_size / lr_batch_size
  warmup_steps: 200
eval:
  batch_size: 8192
  max_events: 200000  # between epochs; the final figures use every event
