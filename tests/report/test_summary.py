import numpy as np
import pytest
from scipy import stats
from support.run_directories import BASELINE_IOUS, CLASS_NAMES, IOU_GAINS, write_standalone_run

from retrofpn_plugin import InputError
from retrofpn_plugin.workflows.report import write_report


def test_seeds_are_paired_and_the_interval_is_students_t(runs_directory):
    row = write_report([runs_directory], None, CLASS_NAMES[:1]).sections[0].metric_rows[0]
    baseline = np.array(BASELINE_IOUS) * 100
    expected = stats.ttest_rel(baseline + np.array(IOU_GAINS) * 100, baseline).confidence_interval()
    assert row.values[0] == pytest.approx((40, 10, 3))
    assert [change.compute_confidence_interval() for change in row.changes] == [pytest.approx(expected)]


def test_mean_iou_counts_an_absent_class_as_zero_unless_it_is_deselected(runs_directory):
    for classes, expected_mean, expected_absent in [(None, 40, CLASS_NAMES[2:]), (CLASS_NAMES[:2], 60, [])]:
        (section,) = write_report([runs_directory], None, classes).sections
        assert section.metric_rows[0].values[0].mean == pytest.approx(expected_mean)
        assert section.absent_classes == expected_absent


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (dict(data="other scenes"), "no kind of score in common"),
        (dict(class_names=["a"] * 3), "different classes"),
        ({}, "same settings and seed"),
    ],
)
def test_incomparable_runs_are_rejected(runs_directory, overrides, message):
    write_standalone_run(runs_directory / "extra", 0, 0.1, None, **overrides)
    with pytest.raises(InputError, match=message):
        write_report([runs_directory], None, None)


def test_unknown_class_suggests_the_closest_name(runs_directory):
    with pytest.raises(InputError, match=r"Did you mean 'a\|b'"):
        write_report([runs_directory], None, ["a|c"])
