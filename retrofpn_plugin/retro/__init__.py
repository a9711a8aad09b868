"""Retro-FPN (Xiang et al., ICCV 2023): the head, its loss, and the segmentor that adds both to a backbone."""

from .head import RetroFPN
from .loss import HierarchicalSupervisionLoss
from .segmentor import RetroSegmentor

__all__ = ["HierarchicalSupervisionLoss", "RetroFPN", "RetroSegmentor"]
