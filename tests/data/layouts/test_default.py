import numpy as np
import pytest

from retrofpn_plugin import InputError
from retrofpn_plugin.data.layouts.default import open_default_dataset, write_scene


def test_labels_without_metadata_become_classes_and_only_common_assets_are_used(tmp_path):
    arrays = dict(coord=np.eye(3), color=np.full((3, 3), 9))
    write_scene(tmp_path, "train", 0, arrays | dict(segment=np.array([7, -1, 2]), normal=np.eye(3)))
    write_scene(tmp_path, "val", 0, arrays | dict(segment=np.array([40, 7, -5])))
    dataset = open_default_dataset(tmp_path)
    assert (dataset.class_codes, dataset.features) == ([2, 7, 40], ("relief", "color", "constant"))
    assert dataset.train[0]().segment.tolist() == [1, -1, 0]
    assert dataset.val[0]().segment.tolist() == [2, 1, -1]


def test_missing_split_is_rejected(tmp_path):
    write_scene(tmp_path, "train", 0, dict(coord=np.eye(3), segment=np.arange(3)))
    with pytest.raises(InputError, match="val has no scenes"):
        open_default_dataset(tmp_path)


def test_scenes_without_metadata_share_one_intensity_range(tmp_path):
    for split, strength in [("train", [10, 40, 40]), ("val", [10, 20, 20])]:
        write_scene(tmp_path, split, 0, dict(coord=np.eye(3), segment=np.arange(3), strength=np.array(strength)))
    dataset = open_default_dataset(tmp_path)
    assert dataset.conventions.strength_range == (0, 40)
    assert dataset.val[0]().assets["strength"][:, 0].tolist() == [0.25, 0.5, 0.5]
