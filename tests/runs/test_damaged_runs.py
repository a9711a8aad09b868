"""A corrupt run is either rejected with its path, or reported with scores that it really contains."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.formats import FORMAT_1

from retrofpn_plugin import InputError
from retrofpn_plugin.workflows.report import write_report

POINTCEPT_FILES = {name: (FORMAT_1 / "host" / name).read_bytes() for name in ("config.py", "train.log")}
POINTCEPT_IOUS = [0.7949, 0.1818, 0, 0, 0]  # in both validation and test
STANDALONE_RECORD = json.loads((FORMAT_1 / "demo/retrofpn/run.json").read_text())
KNOWN_REPLACEMENTS = [b"", b"\n", b"\0", b"\xff", b"nan", b"-1", b"None", b"9" * 400, b"()", b"'"]
REPLACEMENTS = st.sampled_from(KNOWN_REPLACEMENTS) | st.binary(max_size=4)


def assert_reported_or_rejected(run_directory, expected_ious):
    """Return whether it was reported."""
    error_message = None
    try:
        write_report([run_directory], run_directory / "report.json", None)
    except InputError as error:
        error_message = str(error)
    if error_message is not None:
        assert run_directory.name in error_message
        return False
    figures = json.loads((run_directory / "report.json").read_text())["figures"]
    stages = {figure["stage"] for figure in figures if figure["group"] == "score"}
    assert stages
    for stage in stages:
        mean_iou, *ious = [figure["mean"] / 100 for figure in figures if figure["stage"] == stage]
        # Damage to a config can shorten its list of class names.
        assert ious == pytest.approx(expected_ious[: len(ious)])
        assert mean_iou == pytest.approx(sum(ious) / len(ious))
    return True


@settings(max_examples=300)
@given(st.sampled_from(list(POINTCEPT_FILES)), st.data())
def test_corrupted_pointcept_file(tmp_path, damaged_name, data):
    tokens = re.findall(rb"[\w.]+|.", POINTCEPT_FILES[damaged_name], re.DOTALL)
    token_indices = [index for index, token in enumerate(tokens) if not token.isspace()]
    for index in data.draw(st.lists(st.sampled_from(token_indices), max_size=3)):
        tokens[index] = data.draw(REPLACEMENTS)
    end = data.draw(st.just(len(tokens)) | st.sampled_from(token_indices))
    damaged_content = b"".join(tokens[:end])
    for name, content in (POINTCEPT_FILES | {damaged_name: damaged_content}).items():
        (tmp_path / name).write_bytes(content)
    is_reported = assert_reported_or_rejected(tmp_path, POINTCEPT_IOUS)
    assert is_reported or damaged_content != POINTCEPT_FILES[damaged_name]


@pytest.mark.parametrize("key", STANDALONE_RECORD)
def test_wrong_value_in_a_standalone_record(tmp_path, key):
    expected_ious = [iou or 0 for iou in STANDALONE_RECORD["iou"]]
    no_scores = [None] * len(STANDALONE_RECORD["iou"])
    for value in (None, "x", -1, 0.5, [], [None], [[1]], {}, dict(loss=None), dict(loss=[]), no_scores):
        (tmp_path / "run.json").write_text(json.dumps(STANDALONE_RECORD | {key: value}))
        is_reported = assert_reported_or_rejected(tmp_path, expected_ious)
        assert not (is_reported and key in ("iou", "task", "class_names", "class_codes"))


def test_misspelt_key_in_a_standalone_record_is_rejected(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(STANDALONE_RECORD | dict(format_version=2, recipy=dict(lr=0.1))))
    with pytest.raises(InputError, match="recipy"):
        write_report([tmp_path], None, None)


@pytest.mark.parametrize("iou", [float("nan"), -0.5, 1.5])
def test_an_iou_outside_its_range_is_rejected(tmp_path, iou):
    (tmp_path / "run.json").write_text(json.dumps(STANDALONE_RECORD | dict(iou=[iou, *STANDALONE_RECORD["iou"][1:]])))
    with pytest.raises(InputError, match="iou has a value that is not a number from 0 to 1"):
        write_report([tmp_path], tmp_path / "report.json", None)
