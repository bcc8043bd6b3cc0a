# rankpool study paper_cifar10_finetune
# The paper's fine-tune, with the control that it lacks. A shorter one, with its steps scaled:
#   --trainer.max_epochs=30 --finetune.start_epoch=20 --lr_scheduler.milestones=[8,16]
config: cifar10_finetune
seeds: 8
arms:
  max: # max pooling throughout, on the same rates
    model.pool: max
  awp_exact_max: # the paper's start, which is saturated
    model.pool: awp
    model.pool_options.init: exact_max
  awp:
    model.pool: awp
