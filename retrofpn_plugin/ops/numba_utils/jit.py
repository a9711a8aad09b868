"""The decorators that compile kernels and their helpers."""

from numba import njit

# Releases the GIL, so that `threads.run_jobs` can use every core.
jit_kernel = njit(cache=True, nogil=True, error_model="numpy")
# Helpers are never called from Python, and omitting their wrappers shortens compilation.
_INLINE_OPTIONS = dict(forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
jit_inline = njit(**_INLINE_OPTIONS)
# For a helper in a hot loop that allocates nothing: it omits the atomic reference counting of its array arguments.
jit_inline_borrowing = njit(**_INLINE_OPTIONS, _nrt=False)
