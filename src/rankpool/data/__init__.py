"""Data sets and the DataModules that serve them as whole batches."""

from rankpool.data.adaptor.arrays import ArrayFile
from rankpool.data.adaptor.base import AdaptedData
from rankpool.data.adaptor.datasets import TorchDatasets
from rankpool.data.base import ImageData
from rankpool.data.classification import Batch, ClassificationData
from rankpool.data.episodes import Episodes
from rankpool.data.few_shot import FewShotData
from rankpool.data.folders.classification import ImageFolder
from rankpool.data.folders.few_shot import FewShotFolder
from rankpool.data.images import ImageSet, TensorImages, stratified_split
from rankpool.data.sources.cifar10 import CIFAR10
from rankpool.data.sources.digits import Digits
from rankpool.data.sources.fashion_mnist import FashionMNIST
from rankpool.data.sources.from_torchvision import CIFAR100, KMNIST, MNIST, STL10, SVHN
from rankpool.data.sources.omniglot import Omniglot
from rankpool.data.spec import DataSpec
from rankpool.data.splits import Splits
from rankpool.data.tasksets import TasksetData
