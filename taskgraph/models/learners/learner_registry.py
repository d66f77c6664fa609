"""The table of learner classes, which the compiler and the architecture file read."""

import importlib
import pkgutil
from functools import cache

from taskgraph.graph.options.option_model import Choice
from taskgraph.models import learners
from taskgraph.models.learners.base_learner import Learner

LEARNER_CLASSES: list[type[Learner]] = []


def add_learner[LearnerType: type[Learner]](learner_class: LearnerType) -> LearnerType:
    """Add `learner_class` to `LEARNER_CLASSES`. Use this as a class decorator, above `saved_as`."""
    LEARNER_CLASSES.append(learner_class)
    return learner_class


def list_learner_classes() -> list[type[Learner]]:
    """Return all learner classes, in an order that does not depend on the order of imports."""
    _import_learner_modules()
    return sorted(LEARNER_CLASSES, key=lambda learner_class: learner_class.__name__)


def find_learner_class(net_options: Choice) -> type[Learner] | None:
    """Return the class that is built from `net_options`, or None if the compiler chooses one, as for `auto`."""
    for learner_class in list_learner_classes():
        if type(net_options) in learner_class.option_types:
            return learner_class
    return None


@cache
def _import_learner_modules() -> None:
    for module in pkgutil.iter_modules(learners.__path__):
        importlib.import_module(f"{learners.__name__}.{module.name}")
