# rankpool fit --config folder --data.root photos/
# Your own images, a folder for each class, on a narrow ResNet-18 that takes any image size.
# For a pretrained network, see the experiment finetune.
model:
  network: resnet18
  network_options:
    width: 16
  backbone_lr: auto # a tenth of the rate, if the network is pretrained
data:
  class_path: ImageFolder
  init_args:
    batch_size: 32
    crop_padding: 2 # flip stays off, because a mirror image can be another class
optimizer:
  class_path: AdamW
  init_args:
    lr: 1e-3
lr_scheduler:
  class_path: ExponentialLR
  init_args:
    gamma: 0.9
trainer:
  max_epochs: 20
