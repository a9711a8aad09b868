"""A reconstruction of UFO-Net, a point cloud classifier."""

from .network import UFONet

__all__ = ["UFONet"]
