"""Helpers that the Numba kernels share. Only `numba_kernel` modules import them, so that Numba loads on first use."""
