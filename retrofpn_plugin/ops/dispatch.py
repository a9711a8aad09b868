"""Selects the backend that runs an operator: the reference implementation, a Numba kernel or a Triton kernel."""

import contextlib
import os
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from enum import Enum
from typing import Generic, TypeVar

import torch
from torch import Tensor

from ..utils.errors import InputError

BACKEND_VARIABLE = "RETROFPN_BACKEND"
PLAIN_VARIABLE = "RETROFPN_PLAIN"

Implementation = TypeVar("Implementation")


class Backend(Enum):
    """The values of RETROFPN_BACKEND."""

    REFERENCE = "reference"
    NUMBA = "numba"
    TRITON = "triton"


DEFAULT_BACKENDS = {"cpu": Backend.NUMBA, "cuda": Backend.TRITON}  # by device type
_is_inside_plain_path = False


@contextlib.contextmanager
def plain_path() -> Iterator[None]:
    """Run the reference implementations in every thread of this process, whatever RETROFPN_BACKEND is."""
    global _is_inside_plain_path
    previous, _is_inside_plain_path = _is_inside_plain_path, True
    try:
        yield
    finally:
        _is_inside_plain_path = previous


def get_forced_backend() -> Backend | None:
    """Return the backend that `plain_path()`, RETROFPN_PLAIN=1 or RETROFPN_BACKEND forces, in that priority.

    Raises:
        InputError: RETROFPN_BACKEND is neither empty nor the value of a `Backend`.
    """
    if _is_inside_plain_path or os.environ.get(PLAIN_VARIABLE) == "1":
        return Backend.REFERENCE
    name = os.environ.get(BACKEND_VARIABLE)
    if not name:
        return None
    try:
        return Backend(name)
    except ValueError:
        names = ", ".join(backend.value for backend in Backend)
        raise InputError(
            f"{BACKEND_VARIABLE}={name!r} is not a backend. Set it to one of {names}, or unset it."
        ) from None


def are_kernels_enabled() -> bool:
    """Return False if the reference backend is forced."""
    return get_forced_backend() is not Backend.REFERENCE


def is_asynchronous(device: torch.device) -> bool:
    """Return whether reading a tensor's values waits for `device`. Interpreted Triton emulates a GPU."""
    return device.type != "cpu" or get_forced_backend() is Backend.TRITON


@dataclass
class _CheckResult:
    """The outcome of a kernel's first-use check."""

    error: str | None = None
    call_count: int = 0
    retry_at: int | None = 1  # the call_count at which the check runs next; None once the result is final


@dataclass
class BackendTable(Generic[Implementation]):
    """The implementations of one operator. `Implementation` is the protocol that their modules satisfy.

    Attributes:
        name: The operator's name in warnings and in `retrofpn doctor`.
        reference: The reference implementation.
        kernel_loaders: A function that imports each backend's kernel, so that Numba and Triton load on first use.
        run_probe: `run_probe(implementation, device, *variant)` returns the outputs for a small fixed input. A variant
            holds every value that the kernel is specialised on, so the probe also detects compilation errors.
        tolerance: The largest accepted error of a probe output, relative to that output's largest magnitude.
        has_float64_kernel: Whether the kernels accept float64. If not, float64 runs the reference implementation.
    """

    name: str
    reference: Implementation
    kernel_loaders: Mapping[Backend, Callable[[], Implementation]]
    run_probe: Callable[..., Sequence[Tensor]]
    tolerance: float = 0.0
    has_float64_kernel: bool = False
    _kernels: dict[Backend, Implementation] = field(default_factory=dict, init=False)
    _check_results: dict[Hashable, _CheckResult] = field(default_factory=dict, init=False)

    def get_preferred_backend(self, device: torch.device, dtype: torch.dtype) -> Backend:
        """Return the forced backend or the device's default, or REFERENCE if that has no kernel for `dtype`."""
        backend = get_forced_backend() or DEFAULT_BACKENDS.get(device.type, Backend.REFERENCE)
        has_kernel = backend in self.kernel_loaders and (dtype != torch.float64 or self.has_float64_kernel)
        return backend if has_kernel else Backend.REFERENCE

    def prefers_eager_kernel(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Return whether an operator that is not registered with the dispatcher should call its kernel.

        `torch.compile` and `torch.export` get the reference implementation, which they can record and fuse.
        """
        if torch.compiler.is_compiling():
            return False
        return self.get_preferred_backend(device, dtype) is not Backend.REFERENCE

    def select_backend(self, device: torch.device, dtype: torch.dtype, *variant: Hashable) -> Implementation:
        """Return the implementation to run on tensors of `device` and `dtype`.

        A default kernel is checked on first use, and replaced by the reference implementation if it fails.
        A forced kernel is neither checked nor replaced, so its errors reach the caller.

        Raises:
            InputError: The forced backend does not support `device`.
        """
        backend = self.get_preferred_backend(device, dtype)
        if backend is Backend.REFERENCE:
            return self.reference
        if get_forced_backend() is not None:
            _check_device_support(backend, device)
        elif self.get_kernel_error(backend, device, *variant):
            return self.reference
        return self._load_kernel(backend)

    def get_kernel_error(self, backend: Backend, device: torch.device, *variant: Hashable) -> str | None:
        """Return why a kernel fails its first-use check, or None. Each variant warns at most once.

        A wrong output is final. An exception may have a transient cause, such as a lack of memory or disk space,
        so the check is repeated after exponentially more calls.
        """
        result = self._check_results.setdefault((backend, device, variant), _CheckResult())
        result.call_count += 1
        if result.retry_at is None or result.call_count < result.retry_at:
            return result.error
        # A new thread has none of the caller's autocast, grad mode or checkpointing state.
        with ThreadPoolExecutor(1) as executor:
            error = executor.submit(self._compare_with_reference, backend, device, variant).exception()
        is_first_failure = error is not None and result.error is None
        result.error = None if error is None else f"{type(error).__name__}: {error}"
        result.retry_at = None if error is None or isinstance(error, ArithmeticError) else result.call_count * 4
        if is_first_failure:
            warnings.warn(
                f"retrofpn: the {self.name} kernel failed its check on {device}, so the slower reference "
                f"implementation runs until it passes. {result.error}",
                stacklevel=2,
            )
        return result.error

    def _load_kernel(self, backend: Backend) -> Implementation:
        if backend not in self._kernels:
            self._kernels[backend] = self.kernel_loaders[backend]()
        return self._kernels[backend]

    def _compare_with_reference(self, backend: Backend, device: torch.device, variant: tuple[Hashable, ...]) -> None:
        actual_outputs = self.run_probe(self._load_kernel(backend), device, *variant)
        expected_outputs = self.run_probe(self.reference, torch.device("cpu"), *variant)
        for output_index, (actual, expected) in enumerate(zip(actual_outputs, expected_outputs, strict=True)):
            # Two correct half-precision results may round to adjacent values.
            is_half = expected.dtype in (torch.float16, torch.bfloat16)
            tolerance = 2 * torch.finfo(expected.dtype).eps if is_half else self.tolerance
            actual, expected = actual.cpu().double(), expected.double()
            absolute_tolerance = tolerance * float(expected.nan_to_num(posinf=0).abs().max())
            if actual.shape != expected.shape or not torch.allclose(actual, expected, rtol=0, atol=absolute_tolerance):
                raise ArithmeticError(f"output {output_index} differs from the reference implementation's")


def _check_device_support(backend: Backend, device: torch.device) -> None:
    if DEFAULT_BACKENDS.get(device.type) is backend:
        return
    if backend is Backend.TRITON and device.type == "cpu":
        if os.environ.get("TRITON_INTERPRET") == "1":
            return
        raise InputError(
            f"{BACKEND_VARIABLE}=triton on CPU tensors needs TRITON_INTERPRET=1, set before Triton is imported."
        )
    raise InputError(
        f"{BACKEND_VARIABLE}={backend.value} does not support tensors on {device}. Move them, or unset the variable."
    )
