# rankpool fit --config cifar10_quick
# Part of the study `benchmark`. The recipe of fashion_mnist_quick, on three convolutions.
extends: fashion_mnist_quick
model:
  network_options:
    widths: [16, 32, 64]
    hidden: []
data: CIFAR10
