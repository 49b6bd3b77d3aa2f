"""NumPy buffers, whose loops are Numba kernels."""
