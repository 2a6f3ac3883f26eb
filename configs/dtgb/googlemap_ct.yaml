# MoMent on DTGB's googlemap_ct. First: dytag import DTGB_FOLDER datasets/googlemap_ct
data:
  path: datasets/googlemap_ct
model:
  name: moment
train:
  batch_size: 512
  lr: 0.001
  lr_batch_size: 512
