"""The `spconv.pytorch` layers that Pointcept uses. Parameters and their initialisation match spconv 2.3."""

import dataclasses
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ..unsupported import make_module_getattr
from .arithmetic import indice_conv, indice_conv_backward
from .pairs import IndexPairs, find_strided_pairs, find_submanifold_pairs

__getattr__ = make_module_getattr("spconv", "pip install spconv on a CPU, or spconv-triton on a GPU")

modules = sys.modules[__name__]  # Pointcept calls `spconv.modules.is_spconv_module`
Identity = nn.Identity
PerAxis = int | Sequence[int]


class _CachedPairs(NamedTuple):
    """What layers with one `indice_key` share: the pairs, and the geometry that they were found for."""

    index_pairs: IndexPairs
    kernel_size: list[int]
    is_submanifold: bool
    input_indices: Tensor
    input_shape: Sequence[int]
    output_row_count: int


@dataclasses.dataclass(eq=False)
class SparseConvTensor:
    """`features` [N, C] at the int32 `indices` [N, 4], which are (scene, x, y, z) within `spatial_shape`."""

    features: Tensor
    indices: Tensor
    spatial_shape: Sequence[int]
    batch_size: int
    indice_dict: dict[str, _CachedPairs] = dataclasses.field(default_factory=dict)

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        return dataclasses.replace(self, features=feature)


class SparseModule(nn.Module):
    """A module that takes a `SparseConvTensor`, and not its features."""


def is_spconv_module(module: nn.Module) -> bool:
    return isinstance(module, SparseModule)


class SparseSequential(nn.Sequential, SparseModule):
    """Passes the sparse tensor to each `SparseModule`, and its features to any other module."""

    def add(self, module: nn.Module, name: str | None = None) -> None:
        self.add_module(name or str(len(self)), module)

    def forward(self, x: Any) -> Any:
        for module in self:
            takes_features = isinstance(x, SparseConvTensor) and not is_spconv_module(module)
            x = x.replace_feature(module(x.features)) if takes_features else module(x)
        return x


class _SparseConvolution(SparseModule):
    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: PerAxis, bias: bool, indice_key: str | None
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.indice_key = in_channels, out_channels, indice_key
        self.kernel_size = _expand_per_axis(kernel_size)
        bound = (in_channels * math.prod(self.kernel_size)) ** -0.5
        self.weight = nn.Parameter(torch.empty(out_channels, *self.kernel_size, in_channels).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(out_channels).uniform_(-bound, bound)) if bias else None

    def _convolve_pairs(self, x: SparseConvTensor, cached: _CachedPairs, is_inverse: bool = False) -> Tensor:
        expected_row_count = cached.output_row_count if is_inverse else len(cached.input_indices)
        # The CPU kernel does not check bounds.
        if x.features.shape != (expected_row_count, self.in_channels) or cached.kernel_size != self.kernel_size:
            raise ValueError(
                f"indice_key={self.indice_key!r} has features {list(x.features.shape)} and "
                f"kernel_size={self.kernel_size}; expected {[expected_row_count, self.in_channels]} and "
                f"{cached.kernel_size}."
            )
        return _Convolve.apply(x.features, self.weight, self.bias, cached, is_inverse)

    def _cache_pairs(self, x: SparseConvTensor, cached: _CachedPairs) -> dict[str, _CachedPairs]:
        return x.indice_dict if self.indice_key is None else {**x.indice_dict, self.indice_key: cached}


class SubMConv3d(_SparseConvolution):
    """A convolution whose output voxels are its input voxels. As in spconv, `stride` and `padding` have no effect."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        *,
        bias: bool = True,
        indice_key: str | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, bias, indice_key)
        if not all(size % 2 for size in self.kernel_size):
            raise ValueError(f"SubMConv3d needs an odd kernel_size, not {kernel_size}.")

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        if self.kernel_size == [1, 1, 1]:
            # spconv reinterprets the [out, in] storage as [in, out], and checkpoints depend on that.
            features = x.features @ self.weight.view(self.in_channels, self.out_channels)
            return x.replace_feature(features if self.bias is None else features + self.bias.to(features.dtype))
        cached = x.indice_dict.get(self.indice_key or "")
        if cached is None:
            index_pairs = find_submanifold_pairs(x.indices, x.spatial_shape, self.kernel_size)
            cached = _CachedPairs(index_pairs, self.kernel_size, True, x.indices, x.spatial_shape, len(x.indices))
        return dataclasses.replace(
            x, features=self._convolve_pairs(x, cached), indice_dict=self._cache_pairs(x, cached)
        )


class SparseConv3d(_SparseConvolution):
    """A downsampling convolution, whose `stride` must equal its `kernel_size`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        *,
        bias: bool = True,
        indice_key: str | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, bias, indice_key)
        if _expand_per_axis(stride) != self.kernel_size or self.kernel_size == [1, 1, 1]:
            raise NotImplementedError(
                f"retrofpn's spconv shim needs stride == kernel_size > 1, not stride={stride} and "
                f"kernel_size={kernel_size}. Use the real package: pip install spconv."
            )

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        shape = [size // stride for size, stride in zip(x.spatial_shape, self.kernel_size, strict=True)]
        index_pairs, indices = find_strided_pairs(x.indices, shape, self.kernel_size)
        cached = _CachedPairs(index_pairs, self.kernel_size, False, x.indices, x.spatial_shape, len(indices))
        return SparseConvTensor(
            self._convolve_pairs(x, cached), indices, shape, x.batch_size, self._cache_pairs(x, cached)
        )


class SparseInverseConv3d(_SparseConvolution):
    """Upsamples to the input voxels of the `SparseConv3d` that has the same `indice_key`."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: PerAxis, indice_key: str, bias: bool = True
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, bias, indice_key)

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        cached = x.indice_dict[self.indice_key or ""]
        features = self._convolve_pairs(x, cached, is_inverse=True)
        return dataclasses.replace(x, features=features, indices=cached.input_indices, spatial_shape=cached.input_shape)


def _expand_per_axis(value: PerAxis) -> list[int]:
    return list(value) if isinstance(value, Sequence) else [value] * 3


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, cached: _CachedPairs, is_inverse: bool
    ) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.index_pairs, ctx.flags = cached.index_pairs, dict(inverse=is_inverse, subm=cached.is_submanifold)
        row_count = len(cached.input_indices) if is_inverse else cached.output_row_count
        return indice_conv(features, weight, *cached.index_pairs, row_count, bias=bias, **ctx.flags)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (features, weight), (pairs, counts) = ctx.saved_tensors, ctx.index_pairs
        grad_features, grad_weight = indice_conv_backward(features, weight, grad, pairs, counts, **ctx.flags)
        return grad_features, grad_weight, grad.sum(0) if ctx.needs_input_grad[2] else None, None, None
