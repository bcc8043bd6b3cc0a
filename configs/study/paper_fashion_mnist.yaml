# rankpool study paper_fashion_mnist
# The paper's four downsamplers at its seven learning rates; figures/grid_optimizer_lr is its
# figure 6. A shorter one: --trainer.max_epochs=2 --grid optimizer.lr=1e-4,1e-3,1e-2
config: fashion_mnist
seeds: 3
arms:
  max:
  avg:
  strided:
  awp: # as in the paper
    model.pool: awp
    model.pool_options.init: gaussian
    model.pool_lr: null
  awp_default:
    model.pool: awp
grid:
  optimizer.lr: [1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2]
