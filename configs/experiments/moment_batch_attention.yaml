# MoMent's causal form beside the published one, whose attention across the batch leaks the label.
#   dytag compare configs/experiments/moment_batch_attention.yaml
protocol: published
data: {encoder: google-bert/bert-base-uncased, pooling: pooler, max_tokens: 512}
model: {name: moment, dim: 768, token_dim: 128, hidden: 512, heads: 2, neighbors: 20, dropout: 0.1, alpha: 0.2}
train: {batch_size: 512, lr: 1.0e-5, epochs: 50, patience: 5}
compare:
  variants:
    - {name: causal}
    - {name: batch attention, model.batch_attention: true}
  datasets: [datasets/enron, datasets/stack_elec, datasets/stack_ubuntu]
  seeds: 5
  metrics: [inductive.auc, auc]
run:
  dir: runs/moment-batch-attention
