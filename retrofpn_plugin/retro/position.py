"""The position encoding of the retro-transformers, for all levels at once."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..layers.linear_norm_fold import fold_linear_norms
from ..ops import Position
from ..ops.moments import compute_offset_moments


class PositionTerms(nn.Module):
    """The layers of δ and θ in Eq. 2. As in the release, one MLP computes both, as one scalar each per head."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(3, 3)
        self.norm = nn.BatchNorm1d(3)
        self.terms = nn.Linear(3, 2 * heads)


def compute_positions(
    modules: Sequence[PositionTerms], coords: Sequence[Tensor], indices: Sequence[Tensor]
) -> list[Position]:
    """Fuse each level's MLP and its batch statistics into the two affine maps that `neighbour_attention` evaluates.

    Args:
        modules: The layers of each level. Their norms' batch counts have been incremented.
        coords: The contiguous [N_l, 3] coordinates of each level.
        indices: Each level's [N_l, K_l] neighbours, as from `find_pyramid_neighbours`.

    Returns:
        The position encoding of each level.
    """

    def compute_moments(depths: list[int]) -> Tensor:
        query_coords = [coords[depth] for depth in depths]
        support_coords = [coords[min(depth + 1, len(coords) - 1)] for depth in depths]
        return compute_offset_moments(query_coords, support_coords, [indices[depth] for depth in depths])

    linears, norms = [module.hidden for module in modules], [module.norm for module in modules]
    hidden = fold_linear_norms(linears, norms, compute_moments)
    with torch.autocast(coords[0].device.type, enabled=False):
        weights = torch.stack([module.terms.weight for module in modules])
        biases = torch.stack([module.terms.bias for module in modules])
    # With cat, each parameter's gradient would be a strided slice, which autograd copies.
    terms = F.pad(weights, (0, 1)) + F.pad(biases[..., None], (3, 0))
    return [Position(*maps) for maps in zip(hidden, terms.unbind(), strict=True)]
