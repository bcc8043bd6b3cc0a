"""The LightningModules."""

from rankpool.tasks.base import Task
from rankpool.tasks.classification import Classifier
from rankpool.tasks.few_shot import FewShotTask
from rankpool.tasks.matching import MatchingNetwork
from rankpool.tasks.prototypical import PrototypicalNetwork
from rankpool.tasks.schedules import WarmupCosine
