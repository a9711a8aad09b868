import numpy as np
import pytest

from retrofpn_plugin import InputError
from retrofpn_plugin.data.splits import select_validation_groups


def test_validation_groups_contain_every_class():
    class_counts = np.array([[100, 0]] * 8 + [[100, 5]] * 2 + [[0, 0]] * 5)
    assert class_counts[select_validation_groups(class_counts, 0.2)].tolist() == [[100, 0], [100, 5]]


def test_single_labelled_group_is_rejected():
    with pytest.raises(InputError, match="labelled points in two areas"):
        select_validation_groups(np.array([[3, 4], [0, 0]]), 0.2)
