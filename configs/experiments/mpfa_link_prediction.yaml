# MPFA's Tables I to IV, and the times of its Figure 9. The paper chose each model's dropout: see mpfa_dropout.yaml.
#   dytag compare configs/experiments/mpfa_link_prediction.yaml
protocol: published
model: {dim: 172, neighbors: 10, dropout: 0.1}
train: {batch_size: 200, lr: 1.0e-4, epochs: 50, patience: 5}
compare:
  models: [gat_t, graphsage_t, jodie, tgat, dyrep, tgn, cawn, edgebank, tcl, graphmixer, dygformer, mpfa]
  reference: mpfa
  datasets:
    - datasets/mooc
    - datasets/unvote
    - datasets/uslegis
    - datasets/lastfm
    - datasets/socialevo
    - datasets/complexdynamics
  seeds: 10
  metrics: [ap, auc, accuracy, inductive.ap, inductive.auc, inductive.accuracy]
run:
  dir: runs/mpfa-link-prediction
