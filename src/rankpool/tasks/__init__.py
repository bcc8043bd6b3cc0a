"""The LightningModules."""

from typing import TYPE_CHECKING

from rankpool.deferred import deferred

if TYPE_CHECKING:
    from rankpool.tasks.base import Task
    from rankpool.tasks.classification import Classifier
    from rankpool.tasks.matching import MatchingNetwork

__all__ = ["Classifier", "MatchingNetwork", "Task"]
_MODULES = ("base", "classification", "matching")
__getattr__ = deferred(__name__, _MODULES, __all__)
