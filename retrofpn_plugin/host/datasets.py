"""The data sets that this package registers in the host's DATASETS. Importing this module also escapes paths."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pointcept.datasets.builder import DATASETS
from pointcept.datasets.scanobjectnn import ScanObjectNNDataset

from ..data.shapes import read_modelnet_hdf5
from .path_escaping import install_config_escaping, install_glob_escaping

install_config_escaping()
install_glob_escaping()


@DATASETS.register_module(force=True)
class ModelNetH5Dataset(ScanObjectNNDataset):
    """The HDF5 distribution of ModelNet40, restricted to `class_names` if set. The base class implements voting."""

    def get_data_list(self) -> Sequence[int]:
        self.shapes = read_modelnet_hdf5(Path(self.data_root), self.split).select_classes(self.class_names)
        return range(len(self.shapes.points))

    def get_data(self, idx: int) -> dict[str, Any]:
        index = idx % len(self.data_list)
        coord, category = self.shapes.points[index].copy(), self.shapes.category[[index]]
        return dict(coord=coord, category=category, name=self.get_data_name(idx))
