# rankpool fit --config fashion_mnist_small_tuned
# The AWP settings that won search_fashion_mnist_small on validation data.
extends: fashion_mnist_small
model:
  pool_options:
    init: avg
    sharing: channel
  pool_lr: 1e-1
