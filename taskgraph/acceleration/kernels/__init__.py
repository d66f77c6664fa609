"""Kernels that numba compiles. Importing numba takes a third of a second, so these modules are imported lazily."""

LANES = 16  # float32 values in a SIMD vector
TILE_WIDTH = 2 * LANES  # values that the narrow kernels process at once, and so the minimum rows in their batch
