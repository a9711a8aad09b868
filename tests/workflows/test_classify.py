import dataclasses
import re

import pytest
import torch
from rich.progress import Progress
from support.processes import run_cli

from retrofpn_plugin import InputError, UFONet
from retrofpn_plugin.runs.records import read_run_record
from retrofpn_plugin.runs.training.classification import Classifier
from retrofpn_plugin.runs.training.datasets import load_shapes
from retrofpn_plugin.workflows.classify import Settings, run_classifier

# 200 training shapes, so an epoch has 6 steps.
SETTINGS = Settings(None, ["torus", "box"], steps=3, epochs=None, votes=2, seed=0, bfloat16=False)
# GPU reductions are not deterministic.
TOLERANCES = dict(rtol=1e-3, atol=1e-4) if torch.cuda.is_available() else dict(rtol=0, atol=0)


def train(output_directory, time_limit=None, settings=SETTINGS):
    return run_classifier(settings, output_directory, time_limit, Progress(disable=True))


def load_weights(path):
    return torch.load(path, "cpu", weights_only=True)["state_dict"]


def test_command_prints_the_accuracy_of_the_saved_model(tmp_path):
    options = ("--steps", 1, "--votes", 2, "--classes", "sphere, cone,saddle", "--seed", 5, "--out", tmp_path)
    stdout = run_cli("demo", "--task", "classify", *options).stdout
    assert "generated shapes, not real data" in stdout
    assert [path.name for path in tmp_path.iterdir()] == ["ufonet"]

    record = read_run_record(tmp_path / "ufonet")
    assert (record.class_names, record.test_shapes) == (["sphere", "cone", "saddle"], [20, 20, 20])
    assert (record.seed, record.votes, record.epochs) == (5, 2, 1 / 9)
    model = Classifier(UFONet(**record.network)).eval()
    model.load_state_dict(load_weights(tmp_path / "ufonet/model.pth"))
    shapes = load_shapes(None, "test", record.class_names)
    with torch.no_grad():
        prediction = model(dict(points=torch.from_numpy(shapes.points)))["cls_logits"].argmax(1).numpy()
    assert record.correct == [(prediction[shapes.category == label] == label).sum() for label in range(3)]

    # The classes have equal sizes, so the class mean equals the overall accuracy.
    expected = [f"{100 * sum(correct) / 60:.1f}" for correct in (record.correct, record.correct_with_voting)]
    for row_name in ("Overall", "Class mean"):
        assert re.findall(r"\d+\.\d", re.search(rf"{row_name}.*", stdout)[0]) == expected
    assert f"{sum(parameter.numel() for parameter in model.parameters()):,} parameters" in stdout


def test_resumed_run_has_the_weights_and_scores_of_an_uninterrupted_run(tmp_path, monkeypatch):
    assert train(tmp_path / "resumed", time_limit=0) is None
    first_step_weights = load_weights(tmp_path / "resumed/ufonet-unfinished.pth")
    with pytest.raises(InputError, match=r"saved with steps=3 \(requested 4\)"):
        train(tmp_path / "resumed", settings=dataclasses.replace(SETTINGS, steps=4))

    uninterrupted = train(tmp_path / "uninterrupted")
    monkeypatch.setattr("retrofpn_plugin.runs.training.classification.CHECKPOINT_INTERVAL_SECONDS", 0)
    resumed = train(tmp_path / "resumed")
    weights = load_weights(tmp_path / "resumed/ufonet/model.pth")
    torch.testing.assert_close(weights, load_weights(tmp_path / "uninterrupted/ufonet/model.pth"), **TOLERANCES)
    assert not any(torch.equal(weights[key], first_step_weights[key]) for key in weights if weights[key].ndim == 2)
    torch.testing.assert_close(resumed.losses, uninterrupted.losses, rtol=min(TOLERANCES["rtol"], 1e-4), atol=0)
    assert (resumed.test_shapes, len(resumed.losses["loss"])) == ([20, 20], 3)
    assert (resumed.correct, resumed.correct_with_voting) == (uninterrupted.correct, uninterrupted.correct_with_voting)
    assert [path.name for path in (tmp_path / "resumed").iterdir()] == ["ufonet"]
    with pytest.raises(InputError, match="already exists"):
        train(tmp_path / "resumed")
