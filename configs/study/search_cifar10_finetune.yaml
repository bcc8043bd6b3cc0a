# rankpool study search_cifar10_finetune
# Chooses the settings of cifar10_finetune_tuned. No run is scored on test data.
config: cifar10_finetune
seeds: 2
settings:
  trainer.limit_test_batches: 0
arms:
  max:
  awp: # the experiment as it is
  search:
    grid:
      model.pool_options.init: [max, avg]
      finetune.pool_lr: [3e-3, 3e-2]
      model.pool_options.sharing: [layer, channel]
