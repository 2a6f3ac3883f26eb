# The ablations of docs/moment-pair.md: each part left out in turn, briefly trained.
#   dytag compare configs/experiments/moment_pair_ablations.yaml
model: {name: moment_pair}
train: {epochs: 5, max_steps: 300}
compare:
  variants:
    - {name: whole}
    - {name: no history, model.history: false}
    - {name: no shared, model.shared: false}
    - {name: no walks, model.walks: false}
    - {name: no likeness, model.likeness: false}
    - {name: no partner attention, model.partner_attention: false}
    - {name: no modalities, model.modalities: false}
    - {name: in time order, train.shuffle: false}
  datasets: [datasets/enron, datasets/icews14, datasets/movielens, datasets/amazon_music]
  seeds: 1
  metrics: [ap]
run:
  dir: runs/moment-pair-ablations
