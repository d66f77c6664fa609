"""Hierarchies of prediction tasks, from a spec to trained and compared models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from taskgraph.api.estimators import TaskGraphClassifier as TaskGraphClassifier
    from taskgraph.api.estimators import TaskGraphRegressor as TaskGraphRegressor
    from taskgraph.api.graphs import TaskGraph, load, loads
    from taskgraph.api.registration import register_loss, register_net, register_source
    from taskgraph.api.saved_run import Model, Run, SpecWarning, open_run
    from taskgraph.diagnostics import SpecError

# The estimators are left out, so that `import *` does not import scikit-learn, which is slow.
__all__ = [
    "Model",
    "Run",
    "SpecError",
    "SpecWarning",
    "TaskGraph",
    "load",
    "loads",
    "open_run",
    "register_loss",
    "register_net",
    "register_source",
]

# Each name is imported when it is first used, since every command imports this file.
_NAMES_BY_MODULE = {
    "api.estimators": ("TaskGraphClassifier", "TaskGraphRegressor"),
    "api.graphs": ("TaskGraph", "load", "loads"),
    "api.registration": ("register_loss", "register_net", "register_source"),
    "api.saved_run": ("Model", "Run", "SpecWarning", "open_run"),
    "diagnostics": ("SpecError",),
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
