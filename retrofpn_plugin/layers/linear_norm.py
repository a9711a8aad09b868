"""The pointwise layer that KPFCNN and UFO-Net share."""

from torch import Tensor, nn

from .normalisation import apply_batch_norm


class LinearNorm(nn.Module):
    """A linear layer without bias, followed by batch norm and an activation.

    Args:
        in_channels: Number of input channels.
        out_channels: Number of output channels.
        activation: Module applied after the batch norm.
    """

    def __init__(self, in_channels: int, out_channels: int, activation: nn.Module) -> None:
        super().__init__()
        self.linear = nn.Linear(in_channels, out_channels, bias=False)
        self.norm = nn.BatchNorm1d(out_channels)
        self.activation = activation

    def forward(self, feat: Tensor) -> Tensor:
        """Map [N, in_channels] features to [N, out_channels]."""
        return self.activation(apply_batch_norm(self.norm, self.linear(feat)))
