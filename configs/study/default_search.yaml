# rankpool study default_search
# Chooses AWP's default start and rate, by the worst shortfall. No run is scored on test data.
# docs/results.md has the commands that give the leading arms more seeds.
experiments:
  cifar10_lenet:
  fashion_mnist_small:
    lr_scheduler: {class_path: MultiStepLR, init_args: {milestones: [16]}}
  omniglot_quick:
  cifar10_resnet9_small:
seeds: 2
settings:
  trainer.limit_test_batches: 0
  plugins: awp_variants.py
arms:
  max:
  avg:
  halving 0.01:
    model.pool_options.init: &halving [0.5333, 0.2667, 0.1333, 0.0667]
    model.pool_lr: 1e-2
  halving 0.1:
    model.pool_options.init: *halving
    model.pool_lr: 1e-1
  halving frozen:
    model.pool_options: {init: *halving, frozen: true}
  steep 0.01:
    model.pool_options.init: [0.7529, 0.1882, 0.0471, 0.0118]
    model.pool_lr: 1e-2
  average 0.01:
    model.pool_options.init: avg
    model.pool_lr: 1e-2
  scale-free 0.01:
    model.pool: awp_scale_free
    model.pool_options.init: *halving
    model.pool_lr: 1e-2
  monotone 0.01:
    model.pool: awp_monotone
    model.pool_options.init: avg # equal shares, which give (0.52, 0.27, 0.15, 0.06)
    model.pool_lr: 1e-2
  paper:
    model.pool_options.init: gaussian
    model.pool_lr: null
