import numpy as np
import pytest

from retrofpn_plugin import InputError
from retrofpn_plugin.data.classes import build_class_mapping

PRESENT_CODES = [-1, 2, 5, 6, 20]


def test_codes_are_merged_ignored_and_encoded():
    classes = build_class_mapping(PRESENT_CODES, ["structure=20,6"], ["5"], use_asprs_names=True)
    assert (classes.names, classes.codes) == (["ground", "structure"], [[2], [20, 6]])
    assert classes.encode_labels(np.array([6, -1, 2, 5, 20])).tolist() == [1, -1, 0, -1, 1]


def test_default_name_that_user_assigned_gets_code_suffix():
    classes = build_class_mapping([2, 5], ["ground=5"], [], use_asprs_names=True)
    assert classes.names == ["ground (2)", "ground"]


@pytest.mark.parametrize(
    ("class_options", "ignore_options", "message"),
    [
        (["a=2", "b=2"], [], "code 2 occurs more than once"),
        (["a=99"], [], "No point has a code of --class a"),
        (["{{fileDirname}}=2"], [], "printable name"),
        ([], ["x"], "--ignore takes comma-separated integers"),
        ([], ["2,5,6"], "define 1 classes"),
    ],
)
def test_invalid_options_are_rejected(class_options, ignore_options, message):
    with pytest.raises(InputError, match=message):
        build_class_mapping(PRESENT_CODES, class_options, ignore_options, use_asprs_names=False)


def test_asprs_codes_of_las_1_4_r15_have_names():
    classes = build_class_mapping([19, 20, 21, 22, 23], [], [], use_asprs_names=True)
    assert classes.names == ["overhead structure", "ignored ground", "snow", "temporal exclusion", "class 23"]
