# rankpool fit --config cifar10_finetune
# LeNet: 100 epochs with max pooling, then 50 with AWP. --model.pool=max is the control.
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
    milestones: [40, 80]
finetune:
  start_epoch: 100
  lr: 1e-4
  pool_lr: 1e-2 # a layer that starts near max has small gradients
trainer:
  max_epochs: 150
