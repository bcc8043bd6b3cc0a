# rankpool study registry_fashion_mnist_small
# Every registered method, with its defaults. A global one replaces only the last pool.
config: fashion_mnist_small
seeds: 5
arms: [
  max, avg, awp, strided, subsample, median, topk, rank_weighted, ordinal, owa, mixed, random_mixed,
  hybrid, gated, blur, s3pool, fractional, stochastic, softpool, exp, entropy, lp, adapool, dpp, lip,
  global_avg, global_max, global_awp,
]
