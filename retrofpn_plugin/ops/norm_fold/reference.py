"""The fold from differentiable torch operators."""

import torch
from torch import Tensor


def compute_affine(layers: Tensor, moments: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return affine [L, 3, 4] and statistics [L, 2, 3]. See `fold_batch_norms` for the arguments."""
    weight, vectors = layers.to(moments.dtype).split([3, 5], dim=1)
    bias, norm_weight, norm_bias, running_mean, running_variance = vectors.unbind(1)
    count = moments[:, 3, 3:].clamp(min=1)
    normalised_moments = moments / count[:, None]
    input_mean = normalised_moments[:, 3:, :3]
    covariance = normalised_moments[:, :3, :3] - input_mean.mT * input_mean
    # Products and sums, because autocast would lower a float32 matrix product to half precision.
    variance = (weight[..., None] * covariance[:, None] * weight[:, :, None]).sum((2, 3)).clamp(min=0)
    variance = torch.where(count > 1, variance, running_variance.detach())
    mean = torch.where(count > 1, (weight * input_mean).sum(2) + bias, running_mean.detach())
    scale = norm_weight * (variance + eps).rsqrt()
    affine = torch.cat([weight * scale[..., None], ((bias - mean) * scale + norm_bias)[..., None]], dim=2)
    statistics = torch.stack([mean.detach(), variance.detach() * count / (count - 1).clamp(min=1)], dim=1)
    return affine.to(layers.dtype), statistics.to(layers.dtype)
