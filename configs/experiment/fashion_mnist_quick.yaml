# rankpool fit --config fashion_mnist_quick
# Part of the study `benchmark`: a whole schedule in well under a minute on one CPU core.
model:
  network: convnet
  network_options:
    widths: [16, 32]
    hidden: [64]
    batch_norm: true
  pool_lr: 1e-1 # few steps, in which a pooling's parameters must settle
data: FashionMNIST
optimizer:
  lr: 1e-2
lr_scheduler: WarmupCosine
trainer:
  max_epochs: 3
