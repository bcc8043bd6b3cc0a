# rankpool sweep fashion_mnist_lr, or with an account: wandb sweep configs/sweep/fashion_mnist_lr.yaml
# The paper's four downsamplers at its seven learning rates, on one seed.
name: fashion_mnist_lr
project: rankpool
program: rankpool
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, fashion_mnist, "${args}"]
method: grid
metric:
  name: best/val_acc
  goal: maximize
parameters:
  model.pool:
    values: [max, avg, strided, awp]
  optimizer.lr:
    values: [1.0e-5, 3.0e-5, 1.0e-4, 3.0e-4, 1.0e-3, 3.0e-3, 1.0e-2]
