# Train on Stack ubuntu with eight GPUs. The same job again resumes.
command:
  - train
  - configs/dtgb/stack_ubuntu.yaml
  - data.path=${DYTAG_STORE}/datasets/stack_ubuntu
  - run.dir=${DYTAG_STORE}/runs/stack_ubuntu
  - cluster.device=cuda
  - cluster.workers=8
  - cluster.cpus_per_worker=4
  - train.checkpoint_steps=500
