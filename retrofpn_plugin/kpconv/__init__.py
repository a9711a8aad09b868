"""KPConv (Thomas et al., ICCV 2019), implemented with torch operators."""

from .family import FAMILY
from .network import KPFCNN

__all__ = ["FAMILY", "KPFCNN"]
