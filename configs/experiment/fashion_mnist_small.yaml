# rankpool fit --config fashion_mnist_small
# The layout of fashion_mnist, small enough for a CPU.
model:
  network: convnet
  network_options:
    widths: [16, 32]
    kernel_size: 3
    hidden: [128]
    dropout: 0.4
  pool_lr: 1e-2 # for every learned pooling, so that it settles within the run
data: FashionMNIST
optimizer:
  lr: 1e-3
trainer:
  max_epochs: 20
