"""Point cloud operators, one directory each.

An operator's `__init__.py` holds its public function, its `custom_op` and its backend table. `reference.py` is the
reference implementation in torch, and `numba_kernel.py` and `triton_kernel.py` are the CPU and GPU kernels.
"""

from .attention import Position, neighbour_attention
from .checks import check_clouds
from .dispatch import plain_path
from .neighbours import knn
from .sampling import farthest_point_sample

__all__ = [
    "Position",
    "check_clouds",
    "farthest_point_sample",
    "knn",
    "neighbour_attention",
    "plain_path",
]
