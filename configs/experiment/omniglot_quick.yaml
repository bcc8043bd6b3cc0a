# rankpool fit --config omniglot_quick
# Part of the study `benchmark`: a narrow Prototypical Network, 20-way 1-shot.
model:
  class_path: PrototypicalNetwork
  init_args:
    network: conv4
    network_options:
      width: 32
    pool_lr: 1e-1 # few steps, in which a pooling's parameters must settle
data:
  class_path: Omniglot
  init_args:
    n_way: 20
    n_shot: 1
    n_query: 20
    batch_size: 1
    train_batches: 600
    val_episodes: 500
    test_episodes: 2000
    class_split: shuffled
    quarter_turns: true
optimizer:
  lr: 1e-2
lr_scheduler: WarmupCosine
trainer:
  max_epochs: 3
