"""The inputs and gradients of neighbour attention. Shape letters are those of `neighbour_attention`."""

from typing import NamedTuple

import torch
from torch import Tensor


class Position(NamedTuple):
    """The position encoding: two affine maps with a ReLU between them, from a neighbour's offset to δ and θ.

    Attributes:
        hidden: [3, 4] weight of the first map, with its bias as the last column.
        terms: [2G, 4] weight and bias of the second map: δ for each head, then θ for each head.
    """

    hidden: Tensor
    terms: Tensor


class AttentionInputs(NamedTuple):
    """The arguments of a backend. All are contiguous."""

    query: Tensor  # [N, C]
    key: Tensor  # [M, C]
    value: Tensor  # [M, C]
    query_coord: Tensor  # [N, 3]
    support_coord: Tensor  # [M, 3]
    neighbour_index: Tensor  # [N, K] int32
    hidden_weight: Tensor  # [3, 4] Position.hidden
    term_weight: Tensor  # [2G, 4] Position.terms

    @property
    def head_count(self) -> int:
        return self.term_weight.shape[0] // 2

    @property
    def head_width(self) -> int:
        return self.query.shape[1] // self.head_count


class AttentionGradients(NamedTuple):
    """The gradients of the differentiable fields of `AttentionInputs`."""

    query: Tensor
    key: Tensor
    value: Tensor
    hidden_weight: Tensor
    term_weight: Tensor


def compute_position_gradients(inputs: AttentionInputs, pair_sums: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of hidden_weight and term_weight from pair_sums [2G, 4, 4] (see the package docstring)."""
    unit_sums, bias_sums = pair_sums[:, :3], pair_sums[:, 3, 3:]
    grad_hidden_weight = (unit_sums * inputs.term_weight[:, :3, None]).sum(0)
    return grad_hidden_weight, torch.cat([(unit_sums * inputs.hidden_weight).sum(2), bias_sums], dim=1)
