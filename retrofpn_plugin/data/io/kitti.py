"""KITTI .bin scans, whose predictions go in a separate .label file."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...utils.errors import InputError
from ..semantic_kitti import SCAN_DTYPE, read_scan
from .base import PointCloudFile


class KittiFile(PointCloudFile):
    """A scan with four float32 values per point and no header."""

    output_suffixes = (".label",)
    field_names = ("x", "y", "z", "remission")

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        if path.name.lower().endswith(".pcd.bin"):
            raise InputError(f"{path} is a nuScenes scan, with 5 values per point; KITTI has 4. Convert it to PLY.")

    def load_points(self) -> None:
        self.points = read_scan(self.path)

    @classmethod
    def read_point_count(cls, path: Path) -> int:
        return path.stat().st_size // SCAN_DTYPE.itemsize

    @classmethod
    def get_output_name(cls, input_path: Path) -> str:
        return f"{input_path.stem}.label"

    def read_field(self, name: str) -> np.ndarray:
        return self.points[:, self.field_names.index(name)]

    def write_predictions(
        self, path: Path, prediction: np.ndarray, confidence: np.ndarray, overwrite_classification: bool
    ) -> Sequence[str]:
        if prediction.max() > 0xFFFF or prediction.min() < 0:
            raise InputError(
                "A .label file stores class codes from 0 to 65535, but the predicted codes range from "
                f"{prediction.min()} to {prediction.max()}."
            )
        path.write_bytes(prediction.astype("<u4").tobytes())
        return ["raw ids"]
