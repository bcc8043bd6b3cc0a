# rankpool study benchmark
# With a method of your own: --plugins idea.py --pools max,avg,awp,idea
# Small networks and short schedules, for two CPU cores. benchmark_gpu is the one for a paper.
experiments: [fashion_mnist_quick, cifar10_quick, omniglot_quick]
seeds: 5
arms: [max, avg, strided, mixed, awp]
