# MoMent's Tables 1 and 4, and the times of its Figures 2a and 5. MoMent is in the causal form.
#   dytag compare configs/experiments/moment_link_prediction.yaml
protocol: published
data: {encoder: google-bert/bert-base-uncased, pooling: pooler, max_tokens: 512}
model: {dim: 768, dropout: 0.1}
train: {batch_size: 256, lr: 1.0e-4, epochs: 50, patience: 5}
compare:
  models: [jodie, dyrep, tgat, cawn, graphmixer, dygformer, tpnet, lkd4dytag]
  variants:
    - name: moment
      model: {name: moment, token_dim: 128, hidden: 512, heads: 2, neighbors: 20, alpha: 0.2}
      train: {batch_size: 512, lr: 1.0e-5}
  reference: moment
  datasets:
    - datasets/enron
    - datasets/icews1819
    - datasets/googlemap_ct
    - datasets/stack_elec
    - datasets/stack_ubuntu
    - datasets/amazon_movies
    - datasets/yelp
  seeds: 5
  metrics: [inductive.auc, inductive.ap, auc, ap]
run:
  dir: runs/moment-link-prediction
