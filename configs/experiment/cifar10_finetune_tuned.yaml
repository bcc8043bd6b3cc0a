# rankpool fit --config cifar10_finetune_tuned
# The AWP settings that won search_cifar10_finetune on validation data.
extends: cifar10_finetune
model:
  pool_options:
    init: avg # where the fine-tuning starts; pretraining is max pooling all the same
    sharing: channel
finetune:
  pool_lr: 3e-3
