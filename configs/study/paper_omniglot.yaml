# rankpool study paper_omniglot
# The paper's Matching Network, 20-way 1-shot. It compares AWP with max pooling only.
# A shorter one: --trainer.max_epochs=10 --lr_scheduler.step_size=2
config: omniglot
seeds: 3
arms:
  max:
  avg:
  awp: # as in the paper
    model.pool: awp
    model.pool_options.init: gaussian
    model.pool_lr: null
  awp_default:
    model.pool: awp
