"""Compilation of a kernel at its first use on a machine, with the result kept in numba's cache."""

from collections.abc import Callable
from typing import Any

from numba import njit

# Three-dimensional float32 arrays, as they are written in a numba signature.
ANY_LAYOUT = "f4[:, :, :]"
C_LAYOUT = "f4[:, :, ::1]"


def compile_kernel(signature: str) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that compiles a function for the numba `signature`, and caches it on disk if possible."""

    def compile_function(function: Callable[..., Any]) -> Any:
        try:
            return njit(signature, cache=True, nogil=True, error_model="numpy")(function)
        except RuntimeError, OSError:  # neither the package's directory nor the user's cache is writable
            return njit(signature, nogil=True, error_model="numpy")(function)

    return compile_function
