# rankpool fit --config omniglot
# A Matching Network, 20-way 1-shot, with one query in each episode.
model:
  class_path: MatchingNetwork
  init_args:
    network: conv4
data:
  class_path: Omniglot
  init_args:
    n_way: 20
    n_shot: 1
    n_query: 1
    batch_size: 32
    train_batches: 1000
    test_episodes: 8000 # the paper's 250 batches
    class_split: shuffled # sorted classes cost about six points: state this with every figure
    quarter_turns: true
optimizer:
  lr: 1e-3
lr_scheduler:
  class_path: StepLR
  init_args:
    step_size: 5
    gamma: 0.5
trainer:
  max_epochs: 30
