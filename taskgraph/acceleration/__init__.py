"""Optional accelerators of a training step: tapes, numba kernels, and the private parts of torch that they need."""
