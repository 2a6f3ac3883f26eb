# MoMent's Table 2.
#   dytag compare configs/experiments/moment_ablations.yaml
protocol: published
data: {encoder: google-bert/bert-base-uncased, pooling: pooler, max_tokens: 512}
model: {name: moment, dim: 768, token_dim: 128, hidden: 512, heads: 2, neighbors: 20, dropout: 0.1, alpha: 0.2}
train: {batch_size: 512, lr: 1.0e-5, epochs: 50, patience: 5}
compare:
  variants:
    - {name: MoMent}
    - {name: w/o Temporal.M, model.temporal: false}
    - {name: w/o Textual.M, model.textual: false}
    - {name: w Structural Only, model.temporal: false, model.textual: false}
    - {name: w/o Align-D, model.align_distributions: false}
    - {name: w/o Align-I, model.align_instances: false}
    - {name: w/o Align, model.align_distributions: false, model.align_instances: false}
  datasets: [datasets/enron, datasets/stack_elec, datasets/stack_ubuntu]
  seeds: 5
  metrics: [inductive.auc]
run:
  dir: runs/moment-ablations
