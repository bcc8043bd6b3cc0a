"""The 8x8 handwritten digits that ship with scikit-learn (Alpaydin and Kaynak, UCI)."""

import numpy as np

from rankpool.data.classification import ClassificationData
from rankpool.data.images import TensorImages, stratified_split
from rankpool.data.splits import Splits

TEST_FRACTION = 0.2


class Digits(ClassificationData):
    """1,797 digits, a fifth of them for testing. Nothing is downloaded."""

    def load(self) -> Splits:
        from sklearn.datasets import load_digits  # half a second that other data sets are spared

        digits = load_digits()
        pixels = np.round(digits.images * (255 / 16)).astype(np.uint8)[..., None]
        train, test = stratified_split(TensorImages(pixels, digits.target), TEST_FRACTION, seed=0)
        return self.with_validation(train, test, tuple(map(str, digits.target_names)))
