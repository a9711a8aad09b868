"""The UFO-Net classifier."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.linear_norm import LinearNorm
from ..ops.checks import MAX_NEIGHBOURS
from ..ops.registration import define_custom_op
from ..pyramid.level import Level, read_input
from ..utils.errors import InputError
from ..utils.settings import accept_numpy_settings, check_positive_integers
from ..utils.tracing import is_tracing
from .attention import UFOLayer
from .grouping import GroupedFeatures


class UFONet(nn.Module):
    """UFO-Net, a point cloud classifier with two grouping stages and four linear-attention layers.

    Args:
        num_classes: Number of classes.
        in_channels: Number of input channels: 3 for xyz, 6 with normals.
        heads: Number of heads in each attention layer.
        head_channels: Number of channels per head. The paper does not specify it; 32 matches its parameter count.
        neighbours: k, the number of points in a group.
        centres: Number of groups that each of the two stages samples from a cloud.
        radii: Ball query radius of each of the two stages. None uses the nearest neighbours at any distance.
        bfloat16: Run under bfloat16 autocast and return float32 logits. Unlike Pointcept's `enable_amp`, it also
            applies on a CPU and in evaluation.

    Raises:
        InputError: An option is not positive, or `centres` or `radii` does not have two entries.
    """

    @accept_numpy_settings
    def __init__(
        self,
        num_classes: int = 40,
        in_channels: int = 3,
        heads: int = 4,
        head_channels: int = 32,
        neighbours: int = 32,
        centres: Sequence[int] = (512, 256),
        radii: Sequence[float] | None = None,
        bfloat16: bool = False,
    ) -> None:
        super().__init__()
        _check_stage_option("centres", centres)
        if radii is not None:
            _check_stage_option("radii", radii)
        check_positive_integers(
            num_classes=num_classes,
            in_channels=in_channels,
            heads=heads,
            head_channels=head_channels,
            neighbours=neighbours,
            **{f"centres[{stage}]": count for stage, count in enumerate(centres)},
        )
        if neighbours > MAX_NEIGHBOURS:
            raise InputError(f"neighbours={neighbours} exceeds the limit of {MAX_NEIGHBOURS}.")
        self.num_classes = num_classes
        self.in_channels = in_channels
        self.token_count = centres[1]
        self.use_bfloat16 = bfloat16
        relu = nn.ReLU(inplace=True)
        leaky_relu = nn.LeakyReLU(0.2, inplace=True)
        self.embedding = nn.Sequential(LinearNorm(in_channels, 64, relu), LinearNorm(64, 64, relu))
        self.groups = nn.ModuleList()
        for channels, centre_count, radius in zip((64, 128), centres, radii or (None, None), strict=True):
            self.groups.append(GroupedFeatures(channels, 2 * channels, centre_count, neighbours, radius))
        self.layers = nn.ModuleList(UFOLayer(256, heads, head_channels) for _ in range(4))
        self.fuse = LinearNorm(5 * 256, 1024, leaky_relu)
        self.head = nn.Sequential(
            LinearNorm(2048, 512, leaky_relu),
            nn.Dropout(0.5),
            LinearNorm(512, 256, leaky_relu),
            nn.Dropout(0.5),
            nn.Linear(256, num_classes),
        )

    def forward(self, clouds: Tensor | Mapping[str, Any]) -> Tensor:
        """Classify a batch of B point clouds.

        Args:
            clouds: A [B, N, in_channels] tensor whose first three channels are xyz. For clouds of different sizes,
                a dict of `coord` [P, 3], `feat` [P, in_channels] and `offset` [B], where P is the total point count.

        Returns:
            [B, num_classes] logits.

        Raises:
            InputError: A shape is wrong, a cloud is empty, or a value is not finite. Also under `torch.jit.trace`
                in training mode.
        """
        input_dict = _build_input_dict(clouds) if isinstance(clouds, Tensor) else clouds
        if is_tracing():
            if self.training:
                raise InputError("UFONet supports torch.jit.trace only in evaluation mode. Call eval() first.")
            coord, feat = input_dict["coord"], input_dict["feat"]
            level = Level(coord, feat, _read_batch_op(coord, feat, input_dict["offset"], self.in_channels))
        else:
            level = _read_clouds(input_dict, self.in_channels)
        with torch.autocast(level.feat.device.type, torch.bfloat16) if self.use_bfloat16 else contextlib.nullcontext():
            logits = self._compute_logits(level, input_dict["offset"].shape[0])
        return logits.float() if self.use_bfloat16 else logits

    def _compute_logits(self, level: Level, cloud_count: int) -> Tensor:
        feat = self.embedding(level.feat.to(self.fuse.linear.weight.dtype))
        centres = level._replace(coord=level.coord.detach().float(), feat=feat)
        for stage in self.groups:
            centres = stage(centres, cloud_count)
        outputs = [centres.feat.unflatten(0, (-1, self.token_count))]
        for layer in self.layers:
            outputs.append(layer(outputs[-1]))  # Eq. 13 and 14
        fused = self.fuse(torch.cat(outputs, dim=2).flatten(0, 1)).unflatten(0, (-1, self.token_count))  # Eq. 15
        return self.head(torch.cat([fused.amax(1), fused.mean(1)], dim=1))


def _read_clouds(input_dict: Mapping[str, Any], in_channels: int) -> Level:
    """Validate a batch in Pointcept's format and convert it to a level."""
    level = read_input(input_dict)
    if level.feat.shape[1:] != (in_channels,):
        raise InputError(f"The input has {level.feat.shape[-1]} channels; expected in_channels={in_channels}.")
    if not level.feat.isfinite().all():
        raise InputError("feat contains NaN or infinite values. Remove those points.")
    return level


@define_custom_op("read_cloud_batch")
def _read_batch_op(coord: Tensor, feat: Tensor, offset: Tensor, in_channels: int) -> Tensor:
    """Return the [P] cloud ids of a validated batch. A trace would omit checks that are outside an operator."""
    return _read_clouds(dict(coord=coord, feat=feat, offset=offset), in_channels).batch


@_read_batch_op.register_fake
def _make_fake_batch(coord: Tensor, feat: Tensor, offset: Tensor, in_channels: int) -> Tensor:
    return offset.new_empty(coord.shape[0], dtype=torch.long)


def _check_stage_option(name: str, values: Sequence[float]) -> None:
    if not isinstance(values, Sequence) or len(values) != 2 or not all(value > 0 for value in values):
        raise InputError(f"{name}={values!r} must be two positive numbers, one per stage.")


def _build_input_dict(clouds: Tensor) -> dict[str, Tensor]:
    """Convert [B, N, channels] clouds to Pointcept's batch format."""
    if clouds.ndim != 3 or clouds.shape[2] < 3:
        raise InputError(f"clouds has shape {list(clouds.shape)}; expected [B, N, channels], with xyz first.")
    feat = clouds.flatten(0, 1)
    offset = torch.arange(1, clouds.shape[0] + 1, device=clouds.device) * clouds.shape[1]
    return dict(coord=feat[:, :3].detach(), feat=feat, offset=offset)
