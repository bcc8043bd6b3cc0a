"""Data sets that torchvision's own classes download and read."""

from typing import Any, ClassVar

from rankpool.data.adaptor.base import AdaptedData
from rankpool.data.adaptor.datasets import build_dataset
from rankpool.data.cache import Arrays, cached
from rankpool.data.splits import Split
from rankpool.errors import InputError


class TorchvisionData(AdaptedData):
    """Base class of those with a training and a test set.

    Attributes:
        source: The name of torchvision's class.
        files: A pattern for its files under `root`. Its images are cached until they change.
        selectors: The arguments that choose each set.
    """

    source: ClassVar[str]
    files: ClassVar[str]
    selectors: ClassVar[dict[Split, Any]] = {"train": {"train": True}, "test": {"train": False}}

    def datasets(self) -> dict[Split, Any]:
        try:
            return {split: self._dataset(own) for split, own in self.selectors.items()}
        except InputError as error:
            raise InputError(
                f"{str(error).rstrip('.')}. Delete any damaged copy at {self.root / self.files}, "
                "or point --data.root at a copy in torchvision's layout."
            ) from error

    def _dataset(self, arguments: dict[str, Any]) -> Any:
        kind = f"torchvision.datasets.{self.source}"
        config = {"class_path": kind, "init_args": arguments | {"download": True}}
        return build_dataset(config, self.root)

    def survey(self) -> Arrays:
        if type(self).__module__ != __name__:  # a subclass may read other images from these files
            return super().survey()
        root = self.root.resolve()
        key = f"{self.source} {self.selectors} {root} {self.framing()} {self.memory_gb}"
        key += f" {self.trained and (self.trained.channels, self.trained.deep)}"
        return cached(key, sorted(root.glob(self.files)), super().survey)


class MNIST(TorchvisionData):
    """60,000 training and 10,000 test digits, 28x28 and grey (LeCun, Cortes and Burges)."""

    source, files = "MNIST", "MNIST/raw/*"


class KMNIST(TorchvisionData):
    """60,000 training and 10,000 test Kuzushiji characters, 28x28 (Clanuwat et al., 2018)."""

    source, files = "KMNIST", "KMNIST/raw/*"


class CIFAR100(TorchvisionData):
    """50,000 training and 10,000 test photographs in 100 classes, 32x32 (Krizhevsky, 2009)."""

    source, files = "CIFAR100", "cifar-100-python/*"


class SVHN(TorchvisionData):
    """73,257 training and 26,032 test house-number digits, 32x32 (Netzer et al., 2011)."""

    source, files = "SVHN", "*_32x32.mat"
    selectors: ClassVar = {"train": {"split": "train"}, "test": {"split": "test"}}


class STL10(TorchvisionData):
    """5,000 training and 8,000 test photographs, 96x96 (Coates, Lee and Ng, 2011)."""

    source, files = "STL10", "stl10_binary/*"
    selectors = SVHN.selectors
