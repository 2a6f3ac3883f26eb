# MoMent on DTGB's enron. First: dytag import DTGB_FOLDER datasets/enron
data:
  path: datasets/enron
model:
  name: moment
train:
  batch_size: 512
  lr: 0.001
  lr_batch_size: 512
