# rankpool fit --config cifar10_resnet18
# AWP in place of the strided convolutions and the global average pool.
# --model.pool=strided is the original network; --model.global_pool sets the last pool alone.
model:
  network: resnet18
data:
  class_path: CIFAR10
  init_args:
    crop_padding: 4
    flip: true
optimizer:
  class_path: SGD
  init_args:
    lr: 0.1
    momentum: 0.9
    weight_decay: 5e-4
lr_scheduler:
  class_path: MultiStepLR
  init_args:
    milestones: [100, 150]
trainer:
  max_epochs: 200
