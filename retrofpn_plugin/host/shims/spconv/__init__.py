"""Sparse convolution where neither `spconv` nor `spconv-triton` runs, and the correction of `spconv` on a CPU."""
