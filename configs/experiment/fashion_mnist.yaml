# rankpool fit --config fashion_mnist
# The paper's two convolutions, two downsamplers and two linear layers. The sizes are ours.
model:
  network: convnet
  network_options:
    widths: [32, 64]
    kernel_size: 5
    hidden: [1024]
    dropout: 0.4
data: FashionMNIST
optimizer:
  lr: 1e-3
trainer:
  max_epochs: 20
