# The table of docs/results.md: every link model, small and briefly trained, and MoMent as published.
#   dytag compare configs/experiments/narrow_link_models.yaml
model: {dim: 32, token_dim: 32, hidden: 32, time_dim: 32, channel_dim: 8, projection_dim: 32, neighbors: 10}
train: {epochs: 5, batch_size: 200, lr: 3.0e-3, precision: fp32, keep_checkpoints: 1}
compare:
  models: [moment_pair, moment, mpfa, tgn, jodie, dyrep, edgebank, graphmixer, tpnet, cawn, dygformer, tcl, tgat, gat_t, graphsage_t]
  variants:
    - name: lkd4dytag, no teacher
      model: {name: lkd4dytag, distillation: 0}
    - name: moment, published protocol
      protocol: published
      model.name: moment
    - name: moment, published protocol, batch attention
      protocol: published
      model: {name: moment, batch_attention: true}
  datasets: [datasets/stack_beer, datasets/amazon_music]
  seeds: 2
  metrics: [ap, auc, inductive.auc]
run:
  dir: runs/narrow-link-models
