# Train on Yelp with eight GPUs. The same job again resumes.
command:
  - train
  - configs/dtgb/yelp.yaml
  - data.path=${DYTAG_STORE}/datasets/yelp
  - run.dir=${DYTAG_STORE}/runs/yelp
  - cluster.device=cuda
  - cluster.workers=8
  - cluster.cpus_per_worker=4
  - train.checkpoint_steps=500
