import shutil

import numpy as np
import pytest
import torch
from support.files import generate_scan
from support.formats import FORMAT_1, FORMAT_3

from retrofpn_plugin import InputError, Predictor
from retrofpn_plugin.runs import predictor as predictor_module

RUN_DIRECTORIES = {"version_1": FORMAT_1 / "demo/retrofpn", "version_2": FORMAT_3 / "demo"}


def generate_street(scene_count=1):
    """Return the arguments of a `Predictor` call, for `scene_count` scenes of 20 m side by side."""
    scans = [generate_scan(seed, stride=12) for seed in range(scene_count)]
    for index, scan in enumerate(scans):
        scan.coord[:, 0] += 20 * index
    coord, _, color, strength = map(np.concatenate, zip(*scans, strict=True))
    return dict(coord=coord, color=color, strength=strength)


def prepend_points(arguments, offsets):
    """Add saturated points, at `offsets` from the first point."""
    count = len(offsets)
    extra = dict(
        coord=arguments["coord"][0] + np.array(offsets), color=np.full((count, 3), 255), strength=np.full(count, 65535)
    )
    return {key: np.concatenate([extra[key], values]) for key, values in arguments.items()}


def assert_same_prediction(actual, expected, rows=slice(None)):
    assert len(np.unique(expected.labels)) > 1
    np.testing.assert_array_equal(actual.labels[rows], expected.labels)
    np.testing.assert_allclose(actual.confidence[rows], expected.confidence, atol=1e-4)


@pytest.mark.parametrize("name", RUN_DIRECTORIES)
def test_tiles_do_not_change_the_prediction(name):
    predictor, arguments, tile_sizes = Predictor(RUN_DIRECTORIES[name]), generate_street(12), []
    expected = predictor(**arguments)
    predictor._segmenter.model.register_forward_pre_hook(lambda _, args: tile_sizes.append(len(args[0]["coord"])))
    assert_same_prediction(predictor(**arguments, tile_points=1000), expected)
    assert len(tile_sizes) >= 4


def test_blocks_and_file_bounds_do_not_change_the_prediction(monkeypatch):
    predictor, arguments = Predictor(RUN_DIRECTORIES["version_2"]), generate_street(12)
    expected, x = predictor(**arguments), arguments["coord"][:, 0] - arguments["coord"][:, 0].min()
    cropped = predictor(**{key: values[x > 33.3] for key, values in arguments.items()})
    is_unchanged = np.isclose(cropped.confidence[x[x > 33.3] > 120], expected.confidence[x > 120], atol=1e-4)
    assert is_unchanged.mean() > 0.995  # another local origin rounds differently, which breaks a few distance ties
    monkeypatch.setattr(predictor_module, "MAX_BLOCK_POINTS", 1000)
    assert np.isclose(predictor(**arguments).confidence, expected.confidence, atol=1e-4).mean() > 0.995


@pytest.mark.parametrize("name", RUN_DIRECTORIES)
def test_flagged_noise_does_not_change_other_points(name):
    predictor, arguments = Predictor(RUN_DIRECTORIES[name]), generate_street()
    noisy_arguments = prepend_points(arguments, [(0, 0, 1e-3)] * 50 + [(0, 0, -30), (9000, 0, 0)])
    prediction = predictor(**noisy_arguments, noise=np.arange(len(noisy_arguments["coord"])) < 52)
    expected = predictor(**arguments)
    assert_same_prediction(prediction, expected, slice(52, None))
    assert (prediction.labels[0], prediction.confidence[0]) == (expected.labels[0], np.float32(1 / 5))


def test_unflagged_stray_points_do_not_change_other_points():
    predictor, arguments = Predictor(RUN_DIRECTORIES["version_2"]), generate_street()
    prediction = predictor(**prepend_points(arguments, [(0, 0, -30), (3, 0, -5), (900, 0, 0), -arguments["coord"][0]]))
    assert_same_prediction(prediction, predictor(**arguments), slice(4, None))


def test_scan_of_only_noise_is_labelled_as_if_unflagged():
    predictor, arguments = Predictor(RUN_DIRECTORIES["version_2"]), generate_street()
    assert_same_prediction(predictor(**arguments, noise=np.ones(len(arguments["coord"]))), predictor(**arguments))


def test_distant_bright_points_do_not_change_the_intensity_scale(caplog):
    predictor, arguments = Predictor(RUN_DIRECTORIES["version_2"]), generate_street()
    expected = predictor(**arguments)
    assert caplog.messages == []
    prediction = predictor(**prepend_points(arguments, arguments["coord"] - arguments["coord"][0] + (500, 0, 0)))
    assert_same_prediction(prediction, expected, slice(len(expected.labels), None))
    assert ["99th percentile 65535" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("name", RUN_DIRECTORIES)
@pytest.mark.parametrize("direction", [(0, 0, 0), (1, 0, 0), (0, 0, 1)])
@pytest.mark.parametrize("point_count", [1, 40])
def test_degenerate_scene_is_labelled(name, direction, point_count):
    coord, predictor = np.arange(point_count)[:, None] * np.array(direction), Predictor(RUN_DIRECTORIES[name])
    labels, confidence = predictor(coord, color=np.ones_like(coord), strength=np.full(point_count, 2000))
    assert np.isin(labels, predictor.class_codes).all()
    assert (confidence >= 1 / 5).all()


@pytest.mark.parametrize(("value", "message"), [(np.nan, "non-finite weights"), (3e38, "non-finite logits")])
def test_diverged_checkpoint_is_rejected(tmp_path, value, message):
    path = shutil.copytree(FORMAT_1 / "demo/baseline", tmp_path / "run") / "model.pth"
    checkpoint = torch.load(path, weights_only=True)
    for key in ("weight", "bias"):
        checkpoint["state_dict"][f"backbone.classifier.1.{key}"].fill_(value)
    torch.save(checkpoint, path)
    with pytest.raises(InputError, match=message):
        Predictor(path.parent)(**generate_street())


@pytest.mark.parametrize(
    ("options", "message"), [(dict(noise=[0, 1]), "noise must be a boolean mask"), (dict(tile_points=-1), "positive")]
)
def test_invalid_argument_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        Predictor(RUN_DIRECTORIES["version_2"])(**generate_street(), **options)


def test_run_without_a_checkpoint_is_rejected(tmp_path):
    shutil.copytree(FORMAT_3 / "host", tmp_path / "run", ignore=shutil.ignore_patterns("*.pth"))
    with pytest.raises(InputError, match=r"run has no checkpoint: .*model_last\.pth does not exist"):
        Predictor(tmp_path / "run")
