"""Stock configs plus the three lines, through `retrofpn run`, on whichever real packages are installed."""

import re

import numpy as np
import pytest
import torch
from support.processes import run_cli

from retrofpn_plugin.data import semantic_kitti
from retrofpn_plugin.data.features import voxelise_points
from retrofpn_plugin.host.shims.selection import select_shims
from retrofpn_plugin.host.smoke_test import BACKBONES

THREE_LINES = """_base_ = ["./{}.py"]
custom_imports = dict(imports=["retrofpn_plugin"])
model = dict(type="RetroFPNSegmentor")
"""
STOCK_CONFIGS = {
    "SpUNet": "semantic_kitti/semseg-spunet-v1m1-0-base",
    "PTv2": "semantic_kitti/semseg-pt-v2m2-0-base",
    "PTv3": "waymo/semseg-pt-v3m1-0-base",  # SemanticKITTI has none
}
HAS_GPU = torch.cuda.is_available()


@pytest.fixture(scope="module")
def data_root(host, sweeps, tmp_path_factory):
    """The sweeps in SemanticKITTI's layout and in Waymo's. On a CPU, a downsampled crop around the sensor."""
    root = tmp_path_factory.mktemp("sweeps")
    for scan in host.glob("data/semantic_kitti/dataset/sequences/*/velodyne/*.bin"):
        sequence, label_path = scan.parents[1].name, scan.parents[1] / f"labels/{scan.stem}.label"
        points = semantic_kitti.read_scan(scan)
        rows = voxelise_points(points[:, :3], 0.2)[0]
        rows = slice(None) if HAS_GPU else rows[np.linalg.norm(points[rows, :2], axis=1).argsort()[:1000]]
        for path, values in ((scan, points), (label_path, np.fromfile(label_path, "<u4"))):
            (target := root / path.relative_to(host / "data/semantic_kitti")).parent.mkdir(parents=True, exist_ok=True)
            values[rows].tofile(target)
        scene = root / ("validation" if sequence == "08" else "training") / sequence / scan.stem
        scene.mkdir(parents=True)
        segment = semantic_kitti.read_classes(label_path, -1)
        for name, values in dict(coord=points[:, :3], strength=points[:, 3:], segment=segment).items():
            np.save(scene / f"{name}.npy", values[rows])
    return root


def parse_training_values(log, key):
    return [float(value) for value in re.findall(rf"Train: \[.* {key}: (\S+)", log)]


def parse_accuracies(log):
    return [float(value) for value in re.findall(r"Val result: \S+ [\d.]+/[\d.]+/([\d.]+\d)", log)]


@pytest.mark.parametrize("name", STOCK_CONFIGS)
def test_a_stock_config_trains_validates_resumes_and_tests(host, script, data_root, tmp_path, monkeypatch, name):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    config = host / f"configs/{STOCK_CONFIGS[name]}-three-lines.py"
    config.write_text(THREE_LINES.format(STOCK_CONFIGS[name].partition("/")[2]))
    options = {f"data.{split}.data_root": data_root for split in ("train", "val", "test")}
    options |= dict(epoch=10, batch_size=3, num_worker=4) if HAS_GPU else dict(epoch=2, batch_size=2, num_worker=1)
    options |= {"eval_epoch": 2, "hooks.5.save_freq": 1, "hooks.6.test_last": True, "seed": 0}

    log = script("train", config, save_path=tmp_path, **options).stderr
    losses = parse_training_values(log, "loss_level0")
    assert np.isfinite(parse_training_values(log, "loss")).all()
    assert np.mean(losses[-5:]) < 0.9 * np.mean(losses[:3])
    assert len(parse_accuracies(log)) == 3  # two validations and the test

    resumed_log = script("train", tmp_path / "config.py", resume=True, weight=tmp_path / "model/epoch_1.pth").stderr
    resumed_losses = parse_training_values(resumed_log, "loss_level0")
    assert len(resumed_losses) == len(losses) // 2
    assert np.mean(resumed_losses[:3]) < 0.9 * np.mean(losses[:3])

    weight = tmp_path / "model/model_last.pth"
    test_log = script("test", tmp_path / "config.py", weight=weight, save_path=tmp_path / "test").stderr
    # The tester draws a random point from each voxel.
    assert parse_accuracies(test_log) == [pytest.approx(parse_accuracies(resumed_log)[-1], abs=0.02)]
    print(f"{name}: loss {losses[0]} to {losses[-1]} in {len(losses)} steps; accuracy {parse_accuracies(test_log)}")


def test_doctor_trains_every_family(host):
    stdout = run_cli("doctor", POINTCEPT_ROOT=str(host), COLUMNS="250").stdout
    assert re.findall(r"(\S+) step +│ passed", stdout) == list(BACKBONES)


def test_doctor_finds_a_voxel_grid_that_fails_only_when_called(host, tmp_path):
    """As in PyG 2.8 without `pyg-lib`, here with its shim disabled."""
    (tmp_path / "torch_geometric/nn").mkdir(parents=True)
    (tmp_path / "torch_geometric/__init__.py").touch()
    (tmp_path / "torch_geometric/utils.py").write_text("from retrofpn_plugin.host.shims.torch_geometric import scatter")
    (tmp_path / "torch_geometric/nn/pool.py").write_text("def voxel_grid(**_):\n    raise ImportError('needs pyg-lib')")
    shims = ",".join(set(select_shims()) - {"torch_geometric", "voxel_grid"})
    process = run_cli(
        "doctor", cwd=tmp_path, check=False, POINTCEPT_ROOT=str(host), RETROFPN_SHIMS=shims, COLUMNS="250"
    )
    assert re.findall(r"(\S+) step +│ failed: ImportError: needs pyg-lib", process.stdout) == ["OA-CNNs", "PTv2"]
    assert (process.returncode, "unset RETROFPN_SHIMS" in process.stdout) == (1, True)
