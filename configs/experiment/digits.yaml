# rankpool fit
# Max pooling, then AWP, on scikit-learn's 8x8 digits. Needs no download.
model:
  network: convnet
  network_options:
    widths: [32, 64]
    hidden: []
    batch_norm: true # without a norm after the pool, the rank weights only chase scale
data:
  class_path: Digits
  init_args:
    batch_size: 64
    noise: 0.5 # the rank weights learn only while there is a loss left to reduce
optimizer:
  lr: 2e-3
finetune:
  start_epoch: 5
  lr: 1e-3
  pool_lr: 5e-2
trainer:
  max_epochs: 20
