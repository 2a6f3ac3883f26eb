# Turn the text of Stack ubuntu into vectors on eight GPUs. The same job again resumes.
command:
  - encode
  - ${DYTAG_STORE}/datasets/stack_ubuntu
  - configs/dtgb/stack_ubuntu.yaml
  - cluster.device=cuda
  - cluster.workers=8
  - cluster.cpus_per_worker=4
