"""`Predictor` on Pointcept runs, and tiles on each backbone family."""

import shutil

import numpy as np
import pytest
import torch
from rich.progress import Progress
from support.files import generate_scan, write_las
from support.formats import FORMAT_1, FORMAT_3, assert_predicts_as_released

from retrofpn_plugin import InputError, Predictor
from retrofpn_plugin.runs.tile_inference import TilePredictor
from retrofpn_plugin.workflows.predict import predict_files
from retrofpn_plugin.workflows.prepare import prepare_dataset

TILE_INVARIANT_BACKBONES = ["spunet-v1m1", "spunet-v1m3", "oacnns-v1m1", "pt-v2m2", "kpfcnn"]
NO_PROGRESS = Progress(disable=True)
GRID_SIZE = 0.2  # of the slim configs


def build_slim_model(config, name):
    from pointcept.models import build_model

    torch.manual_seed(0)
    return build_model(config(f"semantic_kitti/semseg-{name}-0-slim").model).eval()


def create_batch(grid_coord):
    generator = torch.Generator().manual_seed(0)
    coord = (grid_coord + torch.rand(len(grid_coord), 3, generator=generator)) * GRID_SIZE
    feat = torch.randn(len(coord), 4, generator=generator)
    offset = torch.tensor([len(coord)])
    return dict(coord=coord, grid_coord=grid_coord, feat=feat, offset=offset, condition=["SemanticKITTI"])


def create_grid(*shape):
    return torch.cartesian_prod(*map(torch.arange, shape))


@pytest.mark.parametrize("name", TILE_INVARIANT_BACKBONES)
def test_tile_has_the_logits_of_the_whole_scene(config, name):
    """The tile is one of two distant objects, so it has all of its context but another minimum and maximum."""
    first = create_grid(41, 35, 21)[::11]
    batch = create_batch(torch.cat([first * torch.tensor([1, 2, 2]), first + torch.tensor([1013, 7, 5])]))
    model, rows = build_slim_model(config, name), np.arange(len(first), 2 * len(first))
    for module in model.modules():  # initial statistics would leave the coarse levels almost without effect
        if isinstance(module, torch.nn.BatchNorm1d):
            module.train().momentum = 1.0
    with torch.no_grad():
        model(dict(batch))
        expected = model.eval()(dict(batch))["seg_logits"][rows]
    torch.testing.assert_close(TilePredictor(model, batch).predict_logits(rows), expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("name", [*TILE_INVARIANT_BACKBONES, "pt-v1", "pt-v3m1", "pt-v3m2"])
def test_point_line_and_plane_are_labelled(config, name):
    model = build_slim_model(config, name)
    for shape in [(1, 1, 1), (40, 1, 1), (1, 1, 40), (20, 20, 1)]:
        batch = create_batch(create_grid(*shape))
        logits = TilePredictor(model, batch).predict_logits(np.arange(len(batch["coord"])))
        assert logits.shape == (len(batch["coord"]), 19)
        assert logits.isfinite().all()
        assert len(logits) == 1 or logits.std(0).min() > 0  # the points' features reach every class's logit


def test_format_2_run_predicts_as_released_without_its_data_set():
    assert_predicts_as_released(FORMAT_3 / "host", "host", FORMAT_3)


def test_duplicate_points_add_no_forward_pass(tmp_path):
    config_path = shutil.copytree(FORMAT_1 / "host", tmp_path / "run") / "config.py"
    with config_path.open("a") as file:
        file.write("del data['test']['transform'][:2]  # Copy and FirstInCell\n")
    predictor, forward_calls = Predictor(config_path.parent), []
    predictor._segmenter.model.register_forward_pre_hook(lambda *_: forward_calls.append(None))
    coord = (create_grid(20, 20, 1).numpy() + 0.5) * predictor._segmenter.grid_size
    expected, prediction = (
        predictor(points, color=points, strength=np.full(len(points), 0.5))
        for points in (coord, coord[[*range(400), *[7] * 100]])
    )
    assert len(forward_calls) == 2
    np.testing.assert_array_equal(prediction.confidence, expected.confidence[[*range(400), *[7] * 100]])


@pytest.mark.parametrize("is_indoor", [True, False])
def test_stray_points_are_excluded_only_if_a_stock_pipeline_centres_the_scene(tmp_path, is_indoor):
    config_path = shutil.copytree(FORMAT_1 / "host", tmp_path / "run") / "config.py"
    with config_path.open("a") as file:
        file.write("del prepared\n")
        file.write("data['test']['transform'].insert(0, dict(type='CenterShift'))\n" if is_indoor else "")
    predictor = Predictor(config_path.parent)
    coord = np.vstack([create_grid(30, 30, 1), create_grid(30, 1, 9)]).astype(float)
    expected, prediction = (
        predictor(points, color=np.abs(points), strength=np.full(len(points), 0.5))
        for points in (coord, np.vstack([coord, (5, 5, -31), (203, 5, 0)]))
    )
    uniform_probability = np.float32(1 / len(predictor.class_codes))
    assert (expected.confidence > uniform_probability).all()
    assert (prediction.confidence[-2:] == uniform_probability).tolist() == [is_indoor] * 2
    assert np.array_equal(prediction.confidence[:-2], expected.confidence) == is_indoor


def test_unfinished_run_is_rejected_unless_allowed(tmp_path):
    run_directory = shutil.copytree(FORMAT_3 / "host", tmp_path / "run")
    with (run_directory / "config.py").open("a") as file:
        file.write("epoch = 60\neval_epoch = 60\n")
    with pytest.raises(InputError, match="unfinished: its checkpoint is from epoch 1 of 60"):
        Predictor(run_directory)
    scan_path = write_las(tmp_path / "a.las", *generate_scan())
    outputs = predict_files(run_directory, [scan_path], tmp_path / "out", NO_PROGRESS, allow_unfinished=True)
    assert list(outputs) == [(tmp_path / "out/a.las", ["prediction", "confidence"])]


def test_aligned_grid_is_congruent_to_the_voxel_coordinates():
    from pointcept.datasets.transform import Compose

    steps = [dict(type="FirstInCell", grid_size=0.5), dict(type="AlignGrid", grid_size=0.5)]
    scene = Compose(steps)(dict(coord=np.float32([[-0.2, 9.1, 0.1], [3.1, 9.6, 0.6]])))
    assert scene["grid_coord"].tolist() == [[15, 2, 0], [22, 3, 1]]


@pytest.mark.parametrize("name", ["set [1]", "it's", 'a\\new "set"'])
def test_generated_config_lists_its_scenes_in_any_directory(tmp_path, name):
    from pointcept.datasets import build_dataset
    from pointcept.utils.config import Config

    prepare_dataset([write_las(tmp_path / "a.las", *generate_scan())], tmp_path / name, NO_PROGRESS)
    Config.fromfile(str(tmp_path / name / "retrofpn.py")).dump(str(tmp_path / "config.py"))
    dataset = build_dataset(Config.fromfile(str(tmp_path / "config.py")).data.val)
    assert sorted(dataset.data_list) == sorted(map(str, (tmp_path / name / "val").iterdir()))
