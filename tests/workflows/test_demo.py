import dataclasses
import json
import re
import runpy

import numpy as np
import pytest
import torch
from plyfile import PlyData
from rich.progress import Progress
from support.data import ROOT
from support.processes import run_cli, run_cli_after

from retrofpn_plugin import InputError
from retrofpn_plugin.cli.demo import demo as demo_command
from retrofpn_plugin.data.conventions import InputConventions
from retrofpn_plugin.data.hyperparameters import DEMO_HYPERPARAMETERS, Hyperparameters
from retrofpn_plugin.data.layouts import open_dataset
from retrofpn_plugin.data.preprocessing import Preprocessing
from retrofpn_plugin.data.synthetic.scenes import generate_street_scene
from retrofpn_plugin.runs.discovery import open_run
from retrofpn_plugin.runs.standalone_model import load_run
from retrofpn_plugin.runs.training import segmentation
from retrofpn_plugin.runs.training.evaluation import evaluate_segmentation
from retrofpn_plugin.utils.device import get_default_device
from retrofpn_plugin.workflows.demo import choose_output_directory, run_demo


@pytest.fixture
def dataset_root(tmp_path):
    """Pointcept's default layout, with georeferenced coordinates and non-contiguous class codes."""
    root = tmp_path / "données [bold] $a_$"
    for seed, split in enumerate(["train", "val"]):
        scene, directory = generate_street_scene(seed), root / split / "scene"
        directory.mkdir(parents=True)
        np.save(directory / "coord.npy", scene.coord[::8] + (7e5, 6.5e6, 100))
        np.save(directory / "segment.npy", np.array([2, 6, -1, 5, 5, 64, 64])[scene.segment[::8], None])
        np.save(directory / "normal.npy", np.ones_like(scene.coord[::8]))
    return root


def train(root, output_directory):
    return run_demo(open_dataset(root), 2, 0, None, output_directory, Progress(disable=True))


def evaluate_saved_model(record, model, loaders):
    preprocessing = Preprocessing(**record.preprocessing)
    return evaluate_segmentation(model.to(get_default_device()), loaders, preprocessing, len(record.class_names))


def parse_table(stdout):
    """Return the values of each body row by its name."""
    rows = [re.split("[│|]", line)[1:-1] for line in stdout.splitlines() if line.startswith(("│", "|"))]
    return {name.strip(): [value.strip() for value in values] for name, *values in rows}


def test_command_prints_and_exports_the_results_of_the_saved_runs(tmp_path):
    stdout = run_cli("demo", "--steps", 2, cwd=tmp_path).stdout
    assert "generated scenes, not real data" in stdout
    output_directory = tmp_path / "runs/demo"
    expected_names = ["baseline", "labelled.ply", "predictions.png", "report.html", "retrofpn"]
    assert sorted(path.name for path in output_directory.iterdir()) == expected_names
    assert json.loads((output_directory / "retrofpn/run.json").read_text())["format_version"] == 3

    records, models = zip(*(load_run(output_directory / variant) for variant in ("baseline", "retrofpn")), strict=True)
    assert [record.retro for record in records] == [None, {}]
    expected_table = {
        "mIoU (%)": [f"{100 * np.mean(record.iou):.1f}" for record in records],
        "Parameters": [f"{sum(parameter.numel() for parameter in model.parameters()):,}" for model in models],
        "Step time (s)": [f"{record.step_seconds:.3f}" for record in records],
    }
    for index, class_name in enumerate(records[0].class_names):
        expected_table[class_name] = [f"{100 * record.iou[index]:.1f}" for record in records]
    assert parse_table(stdout) == expected_table
    report_tables = "".join(re.findall(r"<table.*?</table>", (output_directory / "report.html").read_text(), re.DOTALL))
    assert set(expected_table["mIoU (%)"]) <= set(re.findall(r"\d+\.\d+", report_tables))

    scene, cloud = generate_street_scene(100), PlyData.read(output_directory / "labelled.ply")["vertex"]
    expected_prediction = evaluate_saved_model(records[1], models[1], [lambda: scene]).first_prediction
    assert np.array_equal(np.column_stack([cloud[axis] for axis in "xyz"]), scene.coord)
    assert np.array_equal(cloud["label"], scene.segment)
    assert (cloud["prediction"] == expected_prediction).mean() > 0.999  # GPU reductions are not deterministic


def test_saved_runs_reproduce_their_scores(dataset_root, tmp_path):
    records = train(dataset_root, tmp_path / "out")
    assert list(records) == ["baseline", "retrofpn"]
    for variant, expected_record in records.items():
        record, model = load_run(tmp_path / "out" / variant)
        assert json.dumps(vars(record)) == json.dumps(vars(expected_record))
        assert (record.class_codes, len(record.losses["loss"])) == ([2, 5, 6, 64], 2)
        assert evaluate_saved_model(record, model, open_dataset(dataset_root).val).class_iou == record.iou


def test_run_stores_the_conventions_of_its_data_set(dataset_root, tmp_path):
    dataset = dataclasses.replace(open_dataset(dataset_root), conventions=InputConventions(strength_range=(2.0, 9.0)))
    run_demo(dataset, 1, 0, None, tmp_path / "out", Progress(disable=True))
    assert open_run(tmp_path / "out/retrofpn").load_model().conventions == dataset.conventions


def test_variants_start_from_the_same_backbone_weights_and_receive_the_same_batches(
    dataset_root, tmp_path, monkeypatch
):
    initial_weights, received_batches, train_model = [], [], segmentation.train_model

    def record_inputs_and_train(model, batches, *args):
        initial_weights.append({key: value.clone() for key, value in model.backbone.state_dict().items()})
        received_batches.append(list(batches))
        train_model(model, received_batches[-1], *args)

    monkeypatch.setattr(segmentation, "train_model", record_inputs_and_train)
    train(dataset_root, tmp_path / "out")
    baseline_weights, retro_weights = initial_weights
    # The head replaces the backbone's classifier, so only the baseline has those keys.
    assert len(retro_weights) > 0.9 * len(baseline_weights)
    torch.testing.assert_close(retro_weights, {key: baseline_weights[key] for key in retro_weights}, rtol=0, atol=0)
    assert [len(batches) for batches in received_batches] == [2, 2]
    torch.testing.assert_close(*received_batches, rtol=0, atol=0)


def test_defaults_with_data_match_the_slim_kpfcnn_config(tmp_path, monkeypatch):
    base_config, overrides = (
        runpy.run_path(ROOT / f"configs/semantic_kitti/semseg-{name}-0-slim.py") for name in ("spunet-v1m1", "kpfcnn")
    )
    config = base_config | overrides
    (crop,) = (transform for transform in config["data"]["train"]["transform"] if transform["type"] == "SphereCrop")
    assert (
        Hyperparameters(config["scheduler"]["max_lr"], batch_size=config["batch_size"], crop_points=crop["point_max"])
        == DEMO_HYPERPARAMETERS
    )
    backbone_options = dict(segmentation.BACKBONE_OPTIONS, depths=tuple(segmentation.BACKBONE_OPTIONS["depths"]))
    assert config["model"]["backbone"].items() >= backbone_options.items()

    step_counts = []
    monkeypatch.setattr("retrofpn_plugin.cli.demo._run_segmentation", lambda data, steps, *_: step_counts.append(steps))
    for options in (dict(data=tmp_path), dict(data=tmp_path, steps=7), {}):
        demo_command(**options)
    assert step_counts == [config["epoch"] * 20 // config["batch_size"], 7, 200]


def test_existing_run_is_not_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/demo/baseline").mkdir(parents=True)
    assert choose_output_directory(None).name == "demo-2"
    with pytest.raises(InputError, match="already exists"):
        choose_output_directory(tmp_path / "runs/demo")


def test_failed_write_leaves_no_output(dataset_root, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("torch.save", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        train(dataset_root, tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(("split", "message"), [("val", "No validation point"), ("train", "No training point")])
def test_unlabelled_split_fails_before_training(dataset_root, tmp_path, split, message):
    path = dataset_root / split / "scene/segment.npy"
    np.save(path, np.full_like(np.load(path), -1))
    with pytest.raises(InputError, match=f"{message} has a label"):
        train(dataset_root, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_truncated_validation_scene_fails_before_training(dataset_root, tmp_path):
    path = dataset_root / "val/scene/coord.npy"
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match=r"Cannot read .*coord.npy"):
        train(dataset_root, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("package", ["plotly", "plyfile"])
def test_missing_optional_dependency_fails_before_training(tmp_path, package):
    process = run_cli_after(f"import sys; sys.modules[{package!r}] = None", "demo", "--steps", 1, cwd=tmp_path)
    assert (process.returncode, package in process.stderr) == (1, True)
    assert not list(tmp_path.iterdir())
