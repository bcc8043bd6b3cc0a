# rankpool fit --config folder_few_shot --data.root photos/
# A Matching Network on your own images, 5-way 1-shot. The splits have different classes,
# so this needs 15 class folders; with fewer, lower --data.n_way.
model:
  class_path: MatchingNetwork
  init_args:
    network: conv4
    backbone_lr: auto # a tenth of the rate, if the network is pretrained
data:
  class_path: FewShotFolder
  init_args:
    n_way: 5
    n_shot: 1
    n_query: 5
    batch_size: 4
    train_batches: 100
    val_episodes: 1000
    test_episodes: 2000
    crop_padding: 2
optimizer:
  lr: 1e-3
trainer:
  max_epochs: 20
