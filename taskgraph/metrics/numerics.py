"""Guards against division by zero and the logarithm of zero."""

import math

import numpy as np
from numpy.typing import ArrayLike

MIN_PROBABILITY = 1e-7  # the smallest p for which float32 distinguishes 1 - p from 1
TINY = 1e-300  # replaces a loss of zero, which has no logarithm


def safe_divide(numerator: ArrayLike, denominator: ArrayLike, default: float = math.nan) -> np.ndarray:
    """Return `numerator / denominator`, with `default` wherever `denominator` is not positive."""
    quotient = np.full(np.broadcast(numerator, denominator).shape, default, float)
    return np.divide(numerator, denominator, out=quotient, where=np.greater(denominator, 0))
