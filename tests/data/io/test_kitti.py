import numpy as np
import pytest

from retrofpn_plugin import InputError
from retrofpn_plugin.data.io import open_point_cloud


def test_nuscenes_scan_is_rejected(tmp_path):
    np.zeros((4, 5), "f4").tofile(tmp_path / "a.pcd.bin")
    with pytest.raises(InputError, match="nuScenes"):
        open_point_cloud(tmp_path / "a.pcd.bin")


@pytest.mark.parametrize("code", [-1, 65536])
def test_class_code_outside_16_bits_is_rejected(tmp_path, code):
    np.ones((1, 4), "<f4").tofile(tmp_path / "a.bin")
    file = open_point_cloud(tmp_path / "a.bin")
    with pytest.raises(InputError, match=f"range from {code} to {code}"):
        file.write_predictions(tmp_path / "a.label", np.array([code]), np.ones(1, "f4"), False)
