# rankpool study tuned_fashion_mnist_small
# Scores the winner of search_fashion_mnist_small, on seeds that the search did not use.
config: fashion_mnist_small
seeds: 10-14
arms:
  max:
  avg:
  awp:
  awp_tuned:
    config: fashion_mnist_small_tuned
