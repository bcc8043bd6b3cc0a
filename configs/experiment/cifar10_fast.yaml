# rankpool fit --config cifar10_fast
# A short modern recipe on ResNet-9, for a GPU. Its full schedule has not been run.
model:
  network: resnet9
  label_smoothing: 0.1
  ema: 0.99
data:
  class_path: CIFAR10
  init_args:
    batch_size: 256
    crop_padding: 4
    flip: true
    erase: 0.5 # mixup and CutMix stay off, since they pay only in longer runs
optimizer:
  class_path: SGD
  init_args:
    lr: 0.2
    momentum: 0.9
    nesterov: true
    weight_decay: 5e-4
lr_scheduler:
  class_path: WarmupCosine
  init_args:
    warmup: 0.1
trainer:
  max_epochs: 50
