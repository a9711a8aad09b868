"""KP-FCNN, the segmentation network of the KPConv paper."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..layers.normalisation import apply_batch_norm
from ..pyramid.level import Level, centre_coordinates, find_nearest_index, read_input
from ..utils.errors import InputError
from ..utils.settings import accept_numpy_settings, check_positive_integers
from ..utils.tracing import check_not_tracing
from .chunking import apply_in_chunks, is_inference
from .geometry import GridPool, Neighbourhood, find_neighbourhood
from .layers import ConvBlock, DeformableKPConv, ResidualBlock, build_unary_block

# Neighbourhood radii, in voxels. Shifted kernel points require a larger one.
RIGID_RADIUS = 2.5
DEFORMABLE_RADIUS = 5.0


class EncoderStage(nn.Module):
    """The encoder blocks of one level.

    Args:
        entry: First block: the stem, or the strided block that reads the finer level. Outputs `channels // 2`.
        channels: Number of output channels.
        block_count: Number of residual blocks after `entry`.
        voxel_size: Voxel size of the level.
        neighbours: Maximum number of neighbours, which is doubled if `deformable`.
        deformable: Use deformable convolutions in the residual blocks.
    """

    def __init__(
        self, entry: nn.Module, channels: int, block_count: int, voxel_size: float, neighbours: int, deformable: bool
    ) -> None:
        super().__init__()
        self.voxel_size = voxel_size
        self.radius = DEFORMABLE_RADIUS if deformable else RIGID_RADIUS
        self.max_neighbours = 2 * neighbours if deformable else neighbours
        self.entry = entry
        self.layers = nn.ModuleList(
            ResidualBlock(channels if index else channels // 2, channels, deformable) for index in range(block_count)
        )

    def find_neighbourhood(self, query: Level, support: Level) -> Neighbourhood:
        """Find the neighbours of `query` in `support`, which is this stage's level."""
        return find_neighbourhood(query, support, self.voxel_size, self.radius, self.max_neighbours)

    def forward(self, level: Level, input_feat: Tensor, strided_neighbourhood: Neighbourhood | None) -> Level:
        """Compute the features of a level.

        Args:
            level: The N points of this level. Its features are unused.
            input_feat: Features of the finer level, or the network's input features for the finest level.
            strided_neighbourhood: The neighbours of `level` in the finer level, or None for the finest level.

        Returns:
            `level` with [N, channels] features.
        """
        neighbourhood = self.find_neighbourhood(level, level)
        feat = self.entry(input_feat, strided_neighbourhood or neighbourhood)
        for layer in self.layers:
            feat = layer(feat, neighbourhood)
        return level._replace(feat=feat)


class DecoderStage(nn.Module):
    """Nearest-neighbour upsampling, concatenation with the skip connection, and a unary block."""

    def __init__(self, coarser_channels: int, channels: int) -> None:
        super().__init__()
        self.fuse = build_unary_block(coarser_channels + channels, channels)

    def forward(self, coarser: Level, skip: Level) -> Level:
        """Return `skip` with the fused [N, channels] features."""
        nearest_index = find_nearest_index(skip, coarser)
        # The linear layer distributes over the concatenation, so its first part runs before upsampling, on fewer rows.
        coarser_weight, skip_weight = self.fuse.linear.weight.split([coarser.feat.shape[1], skip.feat.shape[1]], dim=1)
        coarser_terms = F.linear(coarser.feat, coarser_weight)

        def fuse_rows(index: Tensor, skip_feat: Tensor) -> Tensor:
            feat = torch.addmm(coarser_terms.index_select(0, index), skip_feat, skip_weight.T)
            return self.fuse.activation(apply_batch_norm(self.fuse.norm, feat))

        is_chunked = is_inference(self, coarser.feat, skip.feat)
        feat = apply_in_chunks(fuse_rows, nearest_index, skip.feat, width=len(skip_weight), enabled=is_chunked)
        return skip._replace(feat=feat)


class Classifier(nn.Sequential):
    """Pointwise layers, which run in chunks during inference."""

    def forward(self, feat: Tensor) -> Tensor:
        """Map [N, channels] features to [N, num_classes] logits."""
        return apply_in_chunks(super().forward, feat, width=feat.shape[1], enabled=is_inference(self, feat))


class KPFCNN(nn.Module):
    """KP-FCNN, a U-Net of kernel point convolutions for semantic segmentation.

    Args:
        in_channels: Number of input channels. Include a constant feature: the convolution of all-zero features
            is independent of the geometry.
        num_classes: Number of classes.
        grid_size: Voxel size that the input was downsampled with. It doubles at each coarser level.
        channels: Number of channels of the finest level, a multiple of 4. It doubles at each coarser level.
        depths: Number of residual blocks at each level, finest first. Requires at least two levels.
        neighbours: Maximum number of neighbours within the convolution radius. It is doubled on deformable levels.
        deformable_levels: Number of coarsest levels that use deformable convolutions, less than `len(depths)`.
            If positive, add the values of `take_losses()` to the loss after each training forward pass.
        fixed_grid: Start the pooling grids at the origin of float32 coordinates, instead of at each scene's minimum.

    Raises:
        InputError: An option is out of range.
    """

    @accept_numpy_settings
    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        grid_size: float,
        channels: int = 128,
        depths: Sequence[int] = (1, 2, 2, 2, 2),
        neighbours: int = 32,
        deformable_levels: int = 0,
        fixed_grid: bool = False,
    ) -> None:
        super().__init__()
        check_positive_integers(in_channels=in_channels, num_classes=num_classes, neighbours=neighbours)
        _check_options(grid_size, channels, depths, deformable_levels)
        level_count = len(depths)
        first_deformable_depth = level_count - deformable_levels
        self.in_channels = in_channels
        self.level_channels = [channels * 2**depth for depth in range(level_count)]
        self.pools = nn.ModuleList(GridPool(grid_size * 2**depth, fixed_grid) for depth in range(1, level_count))
        self.encoder = nn.ModuleList()
        for depth, (block_count, width) in enumerate(zip(depths, self.level_channels, strict=True)):
            entry: nn.Module
            if depth == 0:
                entry = ConvBlock(in_channels, width // 2)
            else:
                # A strided block convolves the finer level, so it is deformable if that level is.
                entry = ResidualBlock(width // 2, width // 2, depth > first_deformable_depth, strided=True)
            deformable = depth >= first_deformable_depth
            self.encoder.append(EncoderStage(entry, width, block_count, grid_size * 2**depth, neighbours, deformable))
        self.decoder = nn.ModuleList(DecoderStage(2 * width, width) for width in self.level_channels[:-1])
        self.classifier = Classifier(build_unary_block(channels, channels), nn.Linear(channels, num_classes))

    def forward(self, input_dict: Mapping[str, Any]) -> Tensor:
        """Predict the logits of each point.

        Args:
            input_dict: Contains `coord` [N, 3], `feat` [N, in_channels] and `offset` [B].

        Returns:
            [N, num_classes] logits.

        Raises:
            InputError: The batch is invalid, or `take_losses` was not called after the previous training
                forward pass of a deformable network.
        """
        check_not_tracing("KPFCNN")
        (level,) = centre_coordinates([read_input(input_dict)])
        if level.feat.shape[1:] != (self.in_channels,):
            raise InputError(f"feat has shape {list(level.feat.shape)}; expected [N, in_channels={self.in_channels}].")
        if self.training and self.take_losses():
            raise InputError(
                "take_losses() was not called after the deformable KPFCNN's previous training forward pass. Add its "
                "values to the loss; in Pointcept, use RegularisedSegmentor or RetroFPNSegmentor."
            )
        skips = [self.encoder[0](level, level.feat, None)]
        for depth in range(1, len(self.encoder)):
            skips.append(self._encode_level(depth, skips[-1]))
        level = skips.pop()
        for stage in reversed(self.decoder):
            level = stage(level, skips.pop())
        return self.classifier(level.feat)

    def _encode_level(self, depth: int, finer: Level) -> Level:
        """Pool `finer`, the encoder's output at `depth - 1`, and return its output at `depth`."""
        finer_stage: Any = self.encoder[depth - 1]
        level, _ = self.pools[depth - 1](finer)
        return self.encoder[depth](level, finer.feat, finer_stage.find_neighbourhood(level, finer))

    def take_losses(self) -> dict[str, Tensor]:
        """Return and clear the deformation losses of the last training forward pass.

        Returns:
            The scalars `loss_fitting` and `loss_repulsion`, each summed over the deformable layers. The dict is
            empty for a rigid network, or if there was no training forward pass since the last call.
        """
        layer_losses = []
        for module in self.modules():
            if isinstance(module, DeformableKPConv) and module.losses is not None:
                layer_losses.append(module.losses)
                module.losses = None
        if not layer_losses:
            return {}
        fitting_loss, repulsion_loss = torch.stack(layer_losses).sum(0)
        return dict(loss_fitting=fitting_loss, loss_repulsion=repulsion_loss)


def _check_options(grid_size: float, channels: int, depths: Sequence[int], deformable_levels: int) -> None:
    if channels < 4 or channels % 4:
        raise InputError(f"channels={channels} must be a positive multiple of 4.")
    if not grid_size > 0:
        raise InputError(f"grid_size={grid_size} must be positive.")
    if len(depths) < 2 or min(depths) < 1:
        raise InputError(f"depths={depths} must have at least two entries, all positive.")
    if not 0 <= deformable_levels < len(depths):
        raise InputError(f"deformable_levels={deformable_levels} must be in the range 0 to {len(depths) - 1}.")
