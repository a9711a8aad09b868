import json
import shutil

import numpy as np
import pytest
from support.formats import FORMAT_1

from retrofpn_plugin import InputError
from retrofpn_plugin.runs.launch.fingerprint import compute_data_fingerprint
from retrofpn_plugin.runs.pointcept.config import read_config
from retrofpn_plugin.runs.pointcept.dataset_check import check_dataset_unchanged


@pytest.fixture
def variables(tmp_path):
    """A released run's config, whose `data_root` is "set"."""
    shutil.copytree(FORMAT_1 / "set", tmp_path / "set")
    return read_config(FORMAT_1 / "host/config.py")


@pytest.mark.parametrize("key", ["class_names", "class_codes"])
def test_data_set_with_other_classes_is_refused(tmp_path, variables, key):
    check_dataset_unchanged(tmp_path, variables)
    metadata = json.loads((tmp_path / "set/dataset.json").read_text())
    metadata[key].reverse()
    (tmp_path / "set/dataset.json").write_text(json.dumps(metadata))
    with pytest.raises(InputError, match="has changed since training"):
        check_dataset_unchanged(tmp_path, variables)


def test_fingerprint_detects_other_labels_under_the_same_classes(tmp_path, variables):
    variables["trained_with"] = dict(data=compute_data_fingerprint(tmp_path, variables["data"]))
    check_dataset_unchanged(tmp_path, variables)
    path = tmp_path / "set/val/val00000/segment.npy"
    np.save(path, np.zeros_like(np.load(path)))
    with pytest.raises(InputError, match="has changed since training"):
        check_dataset_unchanged(tmp_path, variables)
