"""Helpers that the Triton kernels share. Only `triton_kernel` modules import them, as Triton may be absent."""
