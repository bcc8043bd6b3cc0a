# rankpool study benchmark_gpu
# With a method of your own: --plugins idea.py --pools max,avg,awp,idea
# The data sets of `benchmark`, on full-size networks and schedules. It has not been run in full.
experiments:
  fashion_mnist_fast:
    config: cifar10_fast
    data: FashionMNIST
    data.crop_padding: 2
    model.global_pool: global_avg # for every arm, or AWP alone would bring a global pool of its own
  cifar10_fast:
    model.global_pool: global_avg
  omniglot:
seeds: 5
settings:
  model.pool_lr: 1e-1 # for every arm, or AWP alone would have a rate of its own
arms: [max, avg, strided, mixed, awp]
