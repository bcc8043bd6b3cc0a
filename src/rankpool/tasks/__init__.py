"""The LightningModules."""

from rankpool.tasks.base import Task
from rankpool.tasks.classification import Classifier
from rankpool.tasks.matching import MatchingNetwork
