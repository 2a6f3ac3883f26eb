# MPFA's Figures 6 and 7. Its text does not list the values, so these are chosen around its settings.
#   dytag compare configs/experiments/mpfa_sweeps.yaml
protocol: published
model: {name: mpfa, dim: 172, heads: 2, neighbors: 10, dropout: 0.1}
train: {batch_size: 200, lr: 1.0e-4, epochs: 50, patience: 5}
compare:
  sweep:
    train.batch_size: [100, 200, 300, 400, 500]
    model.dim: [64, 100, 128, 172, 256]
    model.neighbors: [5, 10, 20, 30, 40, 50]
  datasets: [datasets/mooc, datasets/uslegis]
  seeds: 10
  metrics: [ap, inductive.ap]
run:
  dir: runs/mpfa-sweeps
