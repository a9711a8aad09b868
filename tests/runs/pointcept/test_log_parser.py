from hypothesis import given, settings
from hypothesis import strategies as st
from support.run_directories import format_log_line, format_result_lines, format_step_line, write_pointcept_run

from retrofpn_plugin.runs.discovery import open_run
from retrofpn_plugin.runs.scores import BEST_CHECKPOINT, LAST_CHECKPOINT, CheckpointId, CheckpointKind, Stage

LOG_LINES = [
    format_step_line(1, 3.0),
    *format_result_lines("evaluator", 0.1111),
    format_step_line(2, 9.0),
    format_step_line(2, 2.0),  # repeated after a resumption
    *format_result_lines("evaluator", 0.2222),
    format_log_line("misc", "=> Testing on model_best ..."),
    *format_result_lines("test", 0.3333),
]


def read_ious(directory, log_lines):
    scores = open_run(write_pointcept_run(directory, log_lines)).metrics.scores
    return {(key.stage, key.checkpoint): score.per_class[0] for key, score in scores.items()}


def test_stages_and_checkpoints_are_distinguished(tmp_path):
    expected = {(Stage.VALIDATION, LAST_CHECKPOINT): 0.2222, (Stage.TEST, BEST_CHECKPOINT): 0.3333}
    assert read_ious(tmp_path, LOG_LINES) == expected
    unfinished = CheckpointId(CheckpointKind.UNFINISHED, epoch=1)
    assert read_ious(tmp_path, LOG_LINES[:3]) == {(Stage.VALIDATION, unfinished): 0.1111}


def test_repeated_step_replaces_the_earlier_one(tmp_path):
    metrics = open_run(write_pointcept_run(tmp_path, LOG_LINES)).metrics
    assert (metrics.losses, metrics.costs.step_seconds) == (dict(loss=[3.0, 2.0]), 0.4)


def test_score_of_cached_predictions_is_discarded(tmp_path):
    log_lines = [*LOG_LINES[:-2], format_log_line("test", "1/1: a, loaded pred and label."), *LOG_LINES[-2:]]
    assert read_ious(tmp_path, log_lines) == {(Stage.VALIDATION, LAST_CHECKPOINT): 0.2222}


def test_truncated_score_is_discarded(tmp_path):
    for length in range(len(LOG_LINES[-1])):
        ious = read_ious(tmp_path, [*LOG_LINES[:-1], LOG_LINES[-1][:length]])
        assert ious.get((Stage.TEST, BEST_CHECKPOINT)) in (None, 0.3333)


@settings(max_examples=200)
@given(st.integers(0, len(LOG_LINES) - 1), st.integers(0, 130), st.text("0123456789.-/ x\0", min_size=1, max_size=4))
def test_corrupted_line_gives_only_logged_scores(tmp_path, line_index, offset, noise):
    log_lines = list(LOG_LINES)
    log_lines[line_index] = log_lines[line_index][:offset] + noise + log_lines[line_index][offset:]
    ious = read_ious(tmp_path, log_lines)
    assert ious  # one line cannot affect both stages
    assert set(ious.values()) <= {0.1111, 0.2222, 0.3333}
