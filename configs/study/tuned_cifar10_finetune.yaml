# rankpool study tuned_cifar10_finetune
# Scores the winner of search_cifar10_finetune, on seeds that the search did not use.
config: cifar10_finetune
seeds: 10-14
arms:
  max:
  awp_tuned:
    config: cifar10_finetune_tuned
