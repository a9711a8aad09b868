import numpy as np
import pytest

from retrofpn_plugin.data.conventions import InputConventions, create_conventions


def test_one_range_scales_every_scan():
    conventions = create_conventions([np.arange(51.0), np.arange(51.0, 101), np.array([0.5])])
    assert conventions == InputConventions(2, (0, 99))
    assert conventions.scale_strength(np.array([33.0, 200])).tolist() == [1 / 3, 1]
    assert conventions.scale_strength(np.array([0.0, 1])).tolist() == [0, 1 / 99]
    assert conventions.scale_strength(np.array([0.25, 1])).tolist() == [0.25, 1]


def test_dark_scan_of_a_narrow_float_range_is_scaled_like_the_others():
    conventions = create_conventions([np.array([0.5, 4, 4]), np.array([0.5])])
    assert conventions.scale_strength(np.array([0.5])).tolist() == [0.125]


def test_version_1_scales_each_scan_by_its_own_percentile():
    assert InputConventions().scale_strength(np.array([10.0, 40, 40])).tolist() == [0.25, 1, 1]


@pytest.mark.parametrize(
    ("value", "is_mismatch"), [(0.5, False), (255, True), (300, False), (60_000, False), (65_535, True)]
)
def test_scan_with_another_range_is_described(value, is_mismatch):
    description = InputConventions(2, (0, 4095)).describe_strength_mismatch(np.full(3, value))
    expected = f"its intensity has the 99th percentile {value}, and the data set's has 4095."
    assert description == (expected if is_mismatch else None)
