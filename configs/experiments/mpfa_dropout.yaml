# The choice of dropout behind MPFA's tables, on validation data.
#   dytag compare configs/experiments/mpfa_dropout.yaml
protocol: published
model: {dim: 172, neighbors: 10, dropout: 0.1}
train: {batch_size: 200, lr: 1.0e-4, epochs: 50, patience: 5}
eval: {test: false}
compare:
  models: [gat_t, graphsage_t, jodie, tgat, dyrep, tgn, cawn, tcl, graphmixer, dygformer, mpfa]
  reference: mpfa
  sweep:
    model.dropout: [0.0, 0.1, 0.2, 0.3, 0.4]
  datasets:
    - datasets/mooc
    - datasets/unvote
    - datasets/uslegis
    - datasets/lastfm
    - datasets/socialevo
    - datasets/complexdynamics
  seeds: 1
  period: validation
  metrics: [ap]
run:
  dir: runs/mpfa-dropout
