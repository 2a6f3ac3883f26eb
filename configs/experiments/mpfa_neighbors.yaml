# MPFA's Figure 5. Its text gives the range, 1 to 30, and names only CAWN; the baselines here are those of Figure 9.
#   dytag compare configs/experiments/mpfa_neighbors.yaml
protocol: published
model: {dim: 172, neighbors: 10, dropout: 0.1}
train: {batch_size: 200, lr: 1.0e-4, epochs: 50, patience: 5}
compare:
  models: [mpfa, tgat, cawn, tcl, graphmixer, dygformer]
  sweep:
    model.neighbors: [1, 5, 10, 20, 30]
  datasets: [datasets/mooc, datasets/uslegis]
  seeds: 10
  metrics: [ap, inductive.ap]
run:
  dir: runs/mpfa-neighbors
