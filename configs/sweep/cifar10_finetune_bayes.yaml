# rankpool sweep cifar10_finetune_bayes, or with an account: wandb sweep configs/sweep/cifar10_finetune_bayes.yaml
# A Bayesian search over the weights that AWP's fine-tune starts from, and its logits' rate.
name: cifar10_finetune_bayes
project: rankpool
program: rankpool
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, cifar10_finetune, "${args}"]
method: bayes
run_cap: 24
metric:
  name: best/val_acc
  goal: maximize
parameters:
  model.pool_options.init: # from near max pooling to average pooling
    values:
      - [0.997, 0.001, 0.001, 0.001]
      - [0.979, 0.007, 0.007, 0.007]
      - [0.85, 0.05, 0.05, 0.05]
      - [0.55, 0.15, 0.15, 0.15]
      - [0.25, 0.25, 0.25, 0.25]
  finetune.pool_lr:
    distribution: log_uniform_values
    min: 1.0e-4
    max: 1.0e-1
