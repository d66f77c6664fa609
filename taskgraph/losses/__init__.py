"""The losses: one subclass of `Loss` in each module, all of which are imported here to fill `LOSSES`.

The spec checker reads the attributes of losses, so this package imports torch and NumPy only inside functions.
"""

import importlib
import pkgutil

from taskgraph.losses.base_loss import LOSSES, Loss, add_loss
from taskgraph.losses.output_layout import OutputLayout

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["LOSSES", "Loss", "OutputLayout", "add_loss"]
