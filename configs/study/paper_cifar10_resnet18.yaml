# rankpool study paper_cifar10_resnet18
# The paper compares `original` with `dense_awp`, which changes three things at once. The other
# arms tell them apart; `rankpool report --baseline dense_max` compares the pools alone.
# A shorter one, with its steps scaled: --trainer.max_epochs=50 --lr_scheduler.milestones=[25,38]
config: cifar10_resnet18
seeds: 3
arms:
  original: # strided convolutions, and global average pooling
    model.pool: strided
  dense_max: # stride-1 convolutions, each followed by the pool
    model.pool: max
  dense_avg:
    model.pool: avg
  dense_awp: # as in the paper, with AWP as the global pool too
    model.pool: awp
    model.pool_options.init: gaussian
    model.pool_lr: null
  dense_awp_default:
    model.pool: awp
  global_awp: # the original, with AWP as the global pool alone
    model.pool: strided
    model.global_pool: global_awp
    model.pool_lr: null
