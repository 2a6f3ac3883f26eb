# MPFA's Figure 4. R is the raw perspective, E the evolving one, and D the dynamic update.
#   dytag compare configs/experiments/mpfa_ablations.yaml
protocol: published
model: {name: mpfa, dim: 172, heads: 2, neighbors: 10, dropout: 0.1}
train: {batch_size: 200, lr: 1.0e-4, epochs: 50, patience: 5}
compare:
  variants:
    - {name: MPFA}
    - {name: W/O RP, model.raw: false}
    - {name: W/O EP, model.evolving: false}
    - {name: W/O RED, model.dynamic_update: false}
    - {name: W/O ED, model.raw: false, model.dynamic_update: false}
  datasets: [datasets/mooc, datasets/uslegis]
  seeds: 10
  metrics: [ap, auc, accuracy, inductive.ap, inductive.auc, inductive.accuracy]
run:
  dir: runs/mpfa-ablations
