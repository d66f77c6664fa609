"""Load LightGBM, and choose a thread count with which it can run beside torch."""

import sys
from importlib import import_module
from typing import Any


def import_lightgbm() -> Any:
    """Return the `lightgbm` module. Raise `OSError` with an installation step if its OpenMP library is missing.

    The import takes a second, so it is deferred until trees are trained.
    """
    import_module("torch")  # on macOS, torch's threads crash if LightGBM's OpenMP library was loaded first
    try:
        return import_module("lightgbm")
    except OSError as error:
        if sys.platform != "darwin" or "libomp" not in str(error):
            raise
        message = "LightGBM, which trains the trees, needs the OpenMP library: install it with `brew install libomp`"
        raise OSError(message) from error


def limit_lightgbm_threads(thread_count: int) -> int:
    """Return `thread_count`, or 1 on macOS.

    There, torch and LightGBM each load a copy of libomp, and worker threads crash in the second copy:
    https://github.com/pytorch/pytorch/issues/191933
    """
    return 1 if sys.platform == "darwin" else thread_count
