"""UFO-Net transcribed from the paper, with conventional torch sampling and grouping, on a UFONet's weights.

It is the benchmark's baseline, and the reference implementation for the tests.
"""

import torch
from torch import Tensor

from retrofpn_plugin import UFONet
from retrofpn_plugin.ufo.attention import UFOLayer
from retrofpn_plugin.ufo.grouping import GroupedFeatures


def gather_points(values: Tensor, index: Tensor) -> Tensor:
    """Gather `values` [B, N, C] at the per-cloud point indices `index` [B, ...], and return [B, ..., C]."""
    rows = index + values.shape[1] * torch.arange(len(values), device=values.device).view(-1, *[1] * (index.ndim - 1))
    return values.flatten(0, 1).index_select(0, rows.flatten()).view(*index.shape, -1)


def sample_farthest_points(xyz: Tensor, sample_count: int) -> Tensor:
    """Return the indices [B, sample_count] of a farthest point sample of `xyz` [B, N, 3], starting at index 0."""
    min_squared_distances = torch.full_like(xyz[..., 0], torch.inf)
    sample_indices = [xyz.new_zeros(len(xyz), dtype=torch.long)]
    batch_index = torch.arange(len(xyz), device=xyz.device)
    for _ in range(sample_count - 1):
        squared_distances = (xyz - xyz[batch_index, sample_indices[-1], None]).square().sum(2)
        min_squared_distances = torch.minimum(min_squared_distances, squared_distances)
        sample_indices.append(min_squared_distances.argmax(1))
    return torch.stack(sample_indices, dim=1)


def group_features(stage: GroupedFeatures, xyz: Tensor, feat: Tensor) -> tuple[Tensor, Tensor]:
    """Map `xyz` [B, N, 3] and `feat` [B, N, C] to the centres' coordinates [B, M, 3] and features [B, M, C_out]."""
    centre_index = sample_farthest_points(xyz, stage.centres)
    centre_xyz, centre_feat = gather_points(xyz, centre_index), gather_points(feat, centre_index)
    distance, index = torch.cdist(centre_xyz, xyz).topk(stage.neighbours, largest=False)
    if stage.radius is not None:
        index = torch.where(distance > stage.radius, index[..., :1], index)
    neighbours = gather_points(torch.cat([feat, xyz], dim=2), index)  # Eq. 1
    offsets = neighbours - torch.cat([centre_feat, centre_xyz], dim=2)[:, :, None]  # Eq. 2
    sigma = offsets.square().mean((1, 2, 3), keepdim=True).sqrt()
    local = stage.alpha * offsets / (sigma + 1e-5) + stage.beta  # Eq. 3
    x = torch.cat([local, centre_feat[:, :, None].expand(-1, -1, stage.neighbours, -1)], dim=3)  # Eq. 4
    x = stage.first_norm(stage.first(x.flatten(0, 2))).relu_()
    x = stage.second_norm(stage.second(x)).relu_()
    return centre_xyz, x.view(*index.shape, -1).max(2).values  # Eq. 5


def apply_attention(layer: UFOLayer, x: Tensor) -> Tensor:
    """Apply one UFO offset-attention layer to `x` [B, M, C], and return [B, M, C]."""
    query, key, value = (part.unflatten(2, (layer.heads, -1)).transpose(1, 2) for part in layer.qkv(x).chunk(3, dim=2))

    def cross_normalise(values: Tensor, dim: int) -> Tensor:  # Eq. 11
        return layer.gain * values / values.norm(dim=dim, keepdim=True)

    head_outputs = cross_normalise(query, 3) @ cross_normalise(key.mT @ value, 2)  # Eq. 7
    attention = layer.out(head_outputs.transpose(1, 2).flatten(2))
    return x + layer.offset((x - attention).flatten(0, 1)).view_as(x)


def forward(network: UFONet, clouds: Tensor) -> Tensor:
    """Return the logits [B, num_classes] of `clouds` [B, N, C], whose first three channels are coordinates."""
    xyz, feat = clouds[..., :3], network.embedding(clouds.flatten(0, 1)).unflatten(0, clouds.shape[:2])
    for stage in network.groups:
        xyz, feat = group_features(stage, xyz, feat)
    outputs = [feat]
    for layer in network.layers:
        outputs.append(apply_attention(layer, outputs[-1]))
    fused = network.fuse(torch.cat(outputs, dim=2).flatten(0, 1)).unflatten(0, feat.shape[:2])
    return network.head(torch.cat([fused.amax(1), fused.mean(1)], dim=1))
