# rankpool fit --config cifar10_resnet9_small
# A residual network under SGD, at an eighth of its width, for a CPU.
extends: cifar10_resnet18
model:
  network: resnet9
  network_options:
    width: 8
  global_pool: global_avg # for every pooling, or AWP alone would bring a global pool of its own
lr_scheduler: WarmupCosine
trainer:
  max_epochs: 8
