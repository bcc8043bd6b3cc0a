# rankpool study ranking
# Every registered method, with its defaults, on the experiments of `benchmark`.
# A global method replaces only the last pool.
experiments: [fashion_mnist_quick, cifar10_quick, omniglot_quick]
seeds: 3
arms: [
  max, avg, awp, strided, subsample, median, topk, rank_weighted, ordinal, owa, mixed, random_mixed,
  hybrid, gated, blur, s3pool, fractional, stochastic, softpool, exp, entropy, lp, adapool, dpp, lip,
  global_avg, global_max, global_awp,
]
