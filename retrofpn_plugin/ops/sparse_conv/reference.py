"""Sparse convolution as one gather, matrix product and scatter per tap. See `convolve_sparse` for the arguments."""

import torch
from torch import Tensor


def add_convolution(
    features: Tensor, weight: Tensor, sources: Tensor, targets: Tensor, counts: Tensor, output: Tensor
) -> Tensor:
    """Add the products of all pairs to output [M, B] in place, and return it."""
    for tap, count in enumerate(counts.tolist()):
        output.index_add_(0, targets[tap, :count], features.index_select(0, sources[tap, :count]) @ weight[tap])
    return output


def compute_weight_gradient(
    features: Tensor, grad_output: Tensor, sources: Tensor, targets: Tensor, counts: Tensor
) -> Tensor:
    """Return [T, A, B]: each tap's sum of the outer products of features[source] and grad_output[target]."""
    return torch.stack(
        [
            features.index_select(0, sources[tap, :count]).T @ grad_output.index_select(0, targets[tap, :count])
            for tap, count in enumerate(counts.tolist())
        ]
    )
