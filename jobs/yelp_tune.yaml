# Search settings on Yelp, one GPU a trial. The same job again resumes.
command:
  - tune
  - configs/dtgb/yelp.yaml
  - data.path=${DYTAG_STORE}/datasets/yelp
  - run.dir=${DYTAG_STORE}/studies/yelp
  - cluster.device=cuda
  - cluster.workers=1
  - cluster.cpus_per_worker=4
  - tune.trials=32
  - tune.max_steps=1200
  - tune.every_steps=100
