# rankpool fit --config cifar10_finetune_tuned
# cifar10_finetune, with the AWP settings that won search_cifar10_finetune on validation data.
model:
  network: lenet
  pool_options:
    init: avg # where the fine-tuning starts; pretraining is max pooling all the same
    sharing: channel
data:
  class_path: CIFAR10
  init_args:
    crop_padding: 4
    flip: true
optimizer:
  lr: 1e-3
lr_scheduler:
  class_path: MultiStepLR
  init_args:
    milestones: [40, 80]
finetune:
  start_epoch: 100
  lr: 1e-4
  pool_lr: 3e-3
trainer:
  max_epochs: 150
