"""Point cloud file formats, one module each. Importing this package needs the `tools` extra.

To add a format, subclass `base.PointCloudFile` in a new module and add its suffix to `registry.FILE_FORMATS`.
"""

from .base import PointCloudFile
from .registry import check_point_counts, get_file_format, open_point_cloud, read_header

__all__ = ["PointCloudFile", "check_point_counts", "get_file_format", "open_point_cloud", "read_header"]
