# rankpool study default_confirm
# Scores the winner of default_search on test data, with seeds that the search did not use.
experiments:
  cifar10_lenet:
  fashion_mnist_small:
    lr_scheduler: {class_path: MultiStepLR, init_args: {milestones: [16]}}
  omniglot_quick:
  cifar10_resnet9_small:
seeds: 10-15
arms:
  max:
  avg:
  awp:
    model.pool_lr: auto # two of the experiments have a rate of their own
