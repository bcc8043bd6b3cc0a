# rankpool fit --config fashion_mnist_small_tuned
# fashion_mnist_small, with the AWP settings that won search_fashion_mnist_small on validation data.
model:
  network: convnet
  network_options:
    widths: [16, 32]
    kernel_size: 3
    hidden: [128]
    dropout: 0.4
  pool_options:
    init: avg
    sharing: channel
  pool_lr: 1e-1
data: FashionMNIST
optimizer:
  lr: 1e-3
trainer:
  max_epochs: 20
