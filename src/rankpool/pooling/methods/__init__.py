"""AWP's rivals, a file for each family. Importing a family registers its methods."""

from rankpool.pooling.methods import blends, blur, importance, ranked, relative, sampling, standard
