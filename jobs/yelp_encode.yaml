# Turn the text of Yelp into vectors on eight GPUs. The same job again resumes.
command:
  - encode
  - ${DYTAG_STORE}/datasets/yelp
  - configs/dtgb/yelp.yaml
  - cluster.device=cuda
  - cluster.workers=8
  - cluster.cpus_per_worker=4
