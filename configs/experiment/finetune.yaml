# rankpool fit --config finetune --data.root photos/
# Your own images on a pretrained ResNet-18, at its own size, with every class counting alike.
# It needs timm. On a CPU, --data.image_size=64 is much faster.
extends: folder
model:
  network: timm/resnet18.a1_in1k
  network_options:
    pretrained: true
  pool_lr: null # the optimizer's
  class_weights: balanced
  select_by: balanced_accuracy
optimizer:
  lr: 5e-3 # of the new classifier and the pooling; the backbone gets a tenth
lr_scheduler: WarmupCosine
trainer:
  max_epochs: 10
