"""Images that must stay in one split, such as a patient's."""

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components


def linked(groups: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """A number for each image, equal within a group and for groups that share an image."""
    _, images = np.unique(digests, return_inverse=True)
    count = len(groups)
    links = coo_array((np.ones(count, bool), (groups, count + images)), (2 * count, 2 * count))
    return connected_components(links, directed=False)[1][groups]


def group_choice(labels: np.ndarray, groups: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Mark whole groups, with about `fraction` of every class. No class is marked entirely."""
    _, groups = np.unique(groups, return_inverse=True)
    table = csr_array((np.ones(len(labels), np.int64), (groups, labels)))
    table.sum_duplicates()  # SciPy 1.13 leaves them
    totals = np.bincount(labels)
    wanted, held = np.maximum(1, fraction * totals), np.zeros_like(totals)
    chosen = np.zeros(table.shape[0], bool)
    shuffled = np.random.default_rng(seed).permutation(len(chosen))
    smallest_first = shuffled[np.bincount(groups)[shuffled].argsort(kind="stable")]
    # First the groups that bring the shares nearer, then one for each class that still has none.
    for order, is_filling in ((shuffled, False), (smallest_first, True)):
        for group in order[~chosen[order]]:
            own = slice(*table.indptr[group : group + 2])
            classes, counts = table.indices[own], table.data[own]
            before, after = held[classes], held[classes] + counts
            gain = (abs(before - wanted[classes]) - abs(after - wanted[classes])) / totals[classes]
            helps = not before.all() if is_filling else gain.sum() > 0
            if helps and (after < totals[classes]).all():
                chosen[group], held[classes] = True, after
    return chosen[groups]
