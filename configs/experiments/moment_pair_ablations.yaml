# The ablations of docs/moment-pair.md: each part left out in turn, briefly trained.
#   dytag compare configs/experiments/moment_pair_ablations.yaml
model: {name: moment_pair}
train: {epochs: 1}
eval: {test: false, ranked_events: 1000}
compare:
  variants:
    - {name: whole}
    - {name: no history, model.history: false}
    - {name: no shared, model.shared: false}
    - {name: no walks, model.walks: false}
    - {name: no likeness, model.likeness: false}
    - {name: one random negative, train.negatives: random}
  datasets: [datasets/enron, datasets/icews14, datasets/movielens]
  seeds: 1
  period: validation
  metrics: [mrr, ap]
run:
  dir: runs/moment-pair-ablations
