"""Random generators that are seeded by their purpose, so that they never depend on earlier draws."""

from hashlib import blake2b

import numpy as np


def compute_digest(*parts: object) -> str:
    """Return a hexadecimal hash of the `repr` of `parts`. Unlike `hash`, it is the same in every process."""
    return blake2b(repr(parts).encode(), digest_size=12).hexdigest()


def create_rng(*parts: object) -> np.random.Generator:
    """Return a generator that is seeded by the digest of `parts`."""
    return np.random.default_rng(int(compute_digest(*parts), 16))
