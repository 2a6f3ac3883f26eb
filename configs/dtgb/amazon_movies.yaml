# MoMent on DTGB's amazon_movies. First: dytag import DTGB_FOLDER datasets/amazon_movies
data:
  path: datasets/amazon_movies
model:
  name: moment
train:
  batch_size: 512
  lr: 0.001
  lr_batch_size: 512
