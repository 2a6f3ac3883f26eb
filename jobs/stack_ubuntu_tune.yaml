# Search settings on Stack ubuntu, one GPU a trial. The same job again resumes.
command:
  - tune
  - configs/dtgb/stack_ubuntu.yaml
  - data.path=${DYTAG_STORE}/datasets/stack_ubuntu
  - run.dir=${DYTAG_STORE}/studies/stack_ubuntu
  - cluster.device=cuda
  - cluster.workers=1
  - cluster.cpus_per_worker=4
  - tune.trials=32
  - tune.max_steps=1200
  - tune.every_steps=100
