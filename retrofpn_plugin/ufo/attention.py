"""Unit force operation (UFO) attention, whose cost is linear in the number of points.

Shapes: B clouds, M points per cloud, C channels, G heads of D channels.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..layers.linear_norm import LinearNorm


class UFOLayer(nn.Module):
    """A residual UFO attention layer, in the offset-attention form of PCT.

    Args:
        channels: C.
        heads: G.
        head_channels: D.
    """

    def __init__(self, channels: int, heads: int, head_channels: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(channels, 3 * heads * head_channels, bias=False)
        self.gain = nn.Parameter(torch.randn(heads, 1, 1))  # λ of Eq. 11
        self.out = nn.Linear(heads * head_channels, channels, bias=False)
        self.offset = LinearNorm(channels, channels, nn.ReLU(inplace=True))

    def forward(self, x: Tensor) -> Tensor:
        """Map [B, M, C] features to [B, M, C]."""
        difference = x - self._compute_attention(x)
        return x + self.offset(difference.flatten(0, 1)).view_as(x)

    def _compute_attention(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).to(self.gain.dtype)  # CrossNorm runs in the parameters' precision, also under autocast.
        with torch.autocast(x.device.type, enabled=False):
            query, key, value = qkv.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)  # [B, G, M, D]
            key_value = F.normalize(key.mT @ value, dim=2, eps=1e-6)  # Eq. 12: normalise each column of KᵀV.
            # Eq. 7. Each of the two normalised factors is scaled by λ.
            output = F.normalize(query, dim=3, eps=1e-6) @ (key_value * self.gain.square())
        return self.out(output.transpose(1, 2).flatten(2))
