# rankpool fit --config cifar10_lenet
# The LeNet of cifar10_finetune, with one pooling from the first step.
model:
  network: lenet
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
    milestones: [24]
trainer:
  max_epochs: 30
