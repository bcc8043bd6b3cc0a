"""Data sets and the DataModules that serve them as whole batches."""

from typing import TYPE_CHECKING

from rankpool.deferred import deferred

if TYPE_CHECKING:
    from rankpool.data.base import ImageData, Splits
    from rankpool.data.classification import Batch, ClassificationData
    from rankpool.data.episodes import Episodes
    from rankpool.data.few_shot import FewShotData
    from rankpool.data.folders.classification import ImageFolder
    from rankpool.data.folders.few_shot import FewShotFolder
    from rankpool.data.images import ImageSet, TensorImages, stratified_split
    from rankpool.data.sources.cifar10 import CIFAR10
    from rankpool.data.sources.digits import Digits
    from rankpool.data.sources.fashion_mnist import FashionMNIST
    from rankpool.data.sources.omniglot import Omniglot
    from rankpool.data.spec import DataSpec
    from rankpool.data.tasksets import TasksetData

__all__ = [
    "CIFAR10",
    "Batch",
    "ClassificationData",
    "DataSpec",
    "Digits",
    "Episodes",
    "FashionMNIST",
    "FewShotData",
    "FewShotFolder",
    "ImageData",
    "ImageFolder",
    "ImageSet",
    "Omniglot",
    "Splits",
    "TasksetData",
    "TensorImages",
    "stratified_split",
]
_MODULES = (
    "base",
    "classification",
    "episodes",
    "few_shot",
    "folders.classification",
    "folders.few_shot",
    "images",
    "sources.cifar10",
    "sources.digits",
    "sources.fashion_mnist",
    "sources.omniglot",
    "spec",
    "tasksets",
)
__getattr__ = deferred(__name__, _MODULES, __all__)
