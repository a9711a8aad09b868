"""`MetricsRecorder` in Pointcept's trainer. test_own_data.py covers resumption."""

import json
import shutil

import numpy as np
import pytest
import torch
from support.distributed_training import train_with_host
from support.formats import FORMAT_1
from support.processes import run_on_two_ranks
from support.run_directories import assert_recorded_metrics_match_log

from retrofpn_plugin.host.comparison_configs import resolve_comparison_config
from retrofpn_plugin.runs.metrics import compute_confusion_matrix


def test_two_ranks_record_the_hosts_scores_when_the_sampler_repeats_a_scene(tmp_path):
    data_root, run_directory = shutil.copytree(FORMAT_1 / "set", tmp_path / "set"), tmp_path / "run"
    shutil.copytree(data_root / "train/train00000", data_root / "val/val00002")  # three scenes for two ranks
    options = ["epoch=2", "eval_epoch=2", "batch_size=6", "num_worker=2"]
    cfg = resolve_comparison_config(data_root / "baseline.py", add_head=False, seed=0, options=options)
    cfg.save_path, cfg.data.train.loop = str(run_directory), 4
    cfg.data.train.data_root = cfg.data.val.data_root = cfg.data.test.data_root = str(data_root)
    (run_directory / "model").mkdir(parents=True)
    cfg.dump(str(run_directory / "config.py"))
    run_on_two_ranks(train_with_host, tmp_path, run_directory / "config.py")

    # The slower rank reuses the other's prediction of the repeated scene, which the log parser treats as stale.
    log_path = run_directory / "train.log"
    log_path.write_text(log_path.read_text().replace("loaded pred and label.", ""))
    assert_recorded_metrics_match_log(run_directory, tmp_path / "scratch")
    events = [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]
    assert [event["number"] for event in events if event["event"] == "step"] == list(range(1, events[1]["total"] + 1))
    expected = sum(
        compute_confusion_matrix(
            np.load(scene / "segment.npy").ravel(), np.load(run_directory / f"result/{scene.name}_pred.npy"), 5
        )
        for scene in (data_root / "val").iterdir()
    )
    assert events[-1]["confusion"] == expected.tolist()


@pytest.mark.parametrize(("truth", "expected"), [([0, 0, 1, -1], [[1, 1], [0, 1]]), ([0, 0, 1, 7], None)])
def test_observer_gives_a_matrix_only_if_it_reproduces_the_hosts_counts(truth, expected):
    from pointcept.engines.hooks import evaluator

    from retrofpn_plugin.host.evaluation_observers import ConfusionObserver

    observer, scoring_function = ConfusionObserver(), evaluator.intersection_and_union_gpu
    with observer.observe_validation():
        evaluator.intersection_and_union_gpu(torch.tensor([0, 1, 1, 0]), torch.tensor(truth), 2, -1)
    assert observer.gather_confusion() == expected
    assert evaluator.intersection_and_union_gpu is scoring_function
