# rankpool study search_fashion_mnist_small
# Chooses the settings of fashion_mnist_small_tuned. No run is scored on test data.
config: fashion_mnist_small
seeds: 3
settings:
  trainer.limit_test_batches: 0
arms:
  max:
  avg:
  awp: # the experiment as it is
  search:
    grid:
      model.pool_options.init: [max, avg]
      model.pool_lr: [1e-3, 1e-2, 1e-1]
      model.pool_options.sharing: [layer, channel]
