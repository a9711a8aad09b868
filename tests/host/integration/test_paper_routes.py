"""The procedures of docs/paper.md, on small generated data in each data set's layout."""

import logging
import re
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch
from support.processes import run_cli

from retrofpn_plugin import checkpoints
from retrofpn_plugin.data.synthetic.shapes import generate_shapes
from retrofpn_plugin.runs import metrics
from retrofpn_plugin.workflows.convert import CONFIG

LOG_TOLERANCE = 1e-4  # Pointcept logs four decimal places


def write_room(directory, class_count, label_key="segment", seed=0):
    rng = np.random.default_rng(seed)
    coord = np.mgrid[:36, :36, :1].reshape(3, -1).T * 0.06
    arrays = dict(coord=coord, color=rng.uniform(0, 255, coord.shape), normal=rng.normal(size=coord.shape))
    arrays[label_key] = rng.integers(class_count, size=len(coord))
    directory.mkdir(parents=True)
    for key, values in arrays.items():
        np.save(directory / f"{key}.npy", values)
    return arrays


def read_logged_scores(log_path, metric_names="mIoU/mAcc/allAcc"):
    """Return the values [evaluations, metrics] of every summary line that lists `metric_names`."""
    matches = re.findall(rf"Val result: {metric_names} ([\d./]+\d)", log_path.read_text())
    return np.array([match.split("/") for match in matches], float)


def load_prediction(run_directory):
    (path,) = run_directory.glob("result/*_pred.npy")
    return np.load(path)


def compute_scores(confusion):
    return [
        metrics.compute_class_mean(metrics.compute_class_iou(confusion)),
        metrics.compute_class_mean(metrics.compute_class_accuracy(confusion)),
        metrics.compute_overall_accuracy(confusion),
    ]


def test_six_fold_cross_validation_scores_each_area_and_their_union(host, config, tmp_path):
    from pointcept.engines.defaults import default_setup
    from pointcept.engines.train import TRAINERS

    areas = [f"Area_{number}" for number in range(1, 7)]
    rooms = {area: write_room(tmp_path / "s3dis" / area / "room", 13, seed=seed) for seed, area in enumerate(areas)}
    record_root, confusions = tmp_path / "6-fold", []
    for area in areas:
        # The options of docs/paper.md, then those that shorten the run.
        training_areas = [other for other in areas if other != area]
        options = {"data.train.split": training_areas, "data.val.split": area, "data.test.split": area}
        options |= {f"data.{split}.data_root": str(tmp_path / "s3dis") for split in ("train", "val", "test")}
        options |= dict(epoch=1, eval_epoch=1, batch_size=4, num_worker=1, enable_wandb=False, seed=0)
        cfg = config("s3dis/semseg-pt-v1-0-base-retrofpn", save_path=str(record_root / area), **options)
        cfg.data.test.test_cfg.aug_transform = [[]]
        (record_root / area / "model").mkdir(parents=True)
        TRAINERS.build(dict(type=cfg.train.type, cfg=default_setup(cfg))).train()
        (record_root / area / "result" / f"{area}.pth").rename(record_root / f"{area}.pth")
        prediction = load_prediction(record_root / area)
        confusions.append(metrics.compute_confusion_matrix(rooms[area]["segment"], prediction, 13))

    arguments = ("run", "tools/test_s3dis_6fold.py", "--record_root", record_root)
    run_cli(*arguments, cwd=host, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1")
    expected = [compute_scores(confusion) for confusion in [*confusions, sum(confusions)]]
    np.testing.assert_allclose(read_logged_scores(record_root / "6-fold.log"), expected, atol=LOG_TOLERANCE)


def export_authors_state_dict(model):
    """Return the model's weights under the keys and in the shapes of the authors' checkpoint."""
    authors_layer_names = {name: authors_name for authors_name, name in checkpoints.AUTHORS_STAGE_LAYERS.items()}
    state = {f"module.{key}": value for key, value in model.backbone.state_dict().items()}
    for key, value in model.retro.state_dict().items():
        if match := re.fullmatch(r"(stages|classifiers)\.(\d)\.(.+)\.(\w+)", key):
            group, level, layer, tensor_name = match.groups()
            number = int(level) + 1
            name = f"rt{number}.{authors_layer_names[layer]}" if group == "stages" else f"cls{number}.1"
            is_convolution = "linear_p" in name and value.ndim == 2
            state[f"module.{name}.{tensor_name}"] = value[..., None] if is_convolution else value
    return state


@torch.no_grad()
def predict_fragments(model, fragments, point_count, class_count):
    """Return the labels [point_count] with the highest probability summed over `fragments`."""
    from pointcept.datasets import collate_fn

    device = next(model.parameters()).device
    probabilities = torch.zeros(point_count, class_count, device=device)
    for fragment in fragments:
        batch = {key: value.to(device) for key, value in collate_fn([fragment]).items()}
        probabilities[batch["index"]] += model(batch)["seg_logits"].softmax(1)
    return probabilities.argmax(1).cpu().numpy()


def test_converted_checkpoint_predicts_like_the_original_from_the_authors_features(config, script, tmp_path):
    from pointcept.datasets import build_dataset
    from pointcept.engines.hooks import CheckpointSaver
    from pointcept.models import build_model

    room = write_room(tmp_path / "scannet/val/scene0000_00", 20, label_key="segment20")
    cfg = config(CONFIG[len("configs/") : -3], **{"data.test.data_root": str(tmp_path / "scannet")})
    model = build_model(cfg.model).eval()
    optimizer = torch.optim.AdamW(model.parameters())
    saver = CheckpointSaver()
    saver.trainer = SimpleNamespace(
        cfg=SimpleNamespace(evaluate=False, save_path=tmp_path, enable_amp=False),
        model=SimpleNamespace(state_dict=lambda: export_authors_state_dict(model)),
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, 10),
        epoch=99,
        comm_info={},
        best_metric_value=np.float64(0.76),
        logger=logging.getLogger(),
    )
    (tmp_path / "model").mkdir()
    saver.after_epoch()
    converted_path = tmp_path / "converted.pth"
    run_cli("convert", tmp_path / "model/model_last.pth", "-o", converted_path)
    torch.testing.assert_close(checkpoints.read_weights(converted_path)[0], dict(model.state_dict()))

    fragments = build_dataset(cfg.data.test)[0]["fragment_list"]
    expected_features = np.hstack([room["normal"], room["color"] / 127.5 - 1])[fragments[0]["index"]]
    np.testing.assert_allclose(fragments[0]["feat"][:, 3:], expected_features, atol=1e-5)

    options = {"data.test.data_root": tmp_path / "scannet", "weight": converted_path, "save_path": tmp_path}
    script("test", CONFIG, **options)
    assert "(epoch 100)" in (tmp_path / "test.log").read_text()
    prediction = load_prediction(tmp_path)
    expected_prediction = predict_fragments(model.cuda(), fragments, len(room["coord"]), 20)
    assert (prediction == expected_prediction).mean() > 0.99  # GPU reductions are not deterministic
    expected_scores = compute_scores(metrics.compute_confusion_matrix(room["segment20"], prediction, 20))
    np.testing.assert_allclose(read_logged_scores(tmp_path / "test.log"), [expected_scores], atol=LOG_TOLERANCE)


def write_single_class_shapes(directory, class_names):
    """Write six shapes of class 0 in the ModelNet HDF5, ModelNet text and ScanObjectNN layouts."""
    points = generate_shapes(6, 1024, seed=0).points
    (directory / "shape_names.txt").write_text("\n".join(class_names))
    scanobjectnn_stems = [f"{split}_objectdataset_augmentedrot_scale75" for split in ("training", "test")]
    for stem in ["ply_data_train0", "ply_data_test0", *scanobjectnn_stems]:
        with h5py.File(directory / f"{stem}.h5", "w") as file:
            file["data"], file["label"] = points, np.zeros(len(points), int)
    shape_names = [f"{class_names[0]}_{index}" for index in range(len(points))]
    (directory / class_names[0]).mkdir()
    for shape_name, cloud in zip(shape_names, points, strict=True):
        np.savetxt(directory / class_names[0] / f"{shape_name}.txt", np.hstack([cloud, cloud]), delimiter=",")
    for split in ("train", "test"):
        (directory / f"modelnet40_{split}.txt").write_text("\n".join(shape_names))


@pytest.mark.parametrize(
    "config_name",
    [
        "modelnet40/cls-ufonet-0-hdf5",
        "modelnet40/cls-ufonet-1-text",
        "modelnet40/cls-ufonet-3-modelnet10-short",
        "scanobjectnn/cls-ufonet-0-pb-t50-rs",
    ],
)
def test_ufonet_learns_a_single_class_and_is_tested_with_voting(config, script, tmp_path, config_name):
    class_names = config(config_name).data.names
    # A single class converges in a few steps. Pointcept's ClsVotingTester raises if the accuracy is 0.
    write_single_class_shapes(tmp_path, class_names)
    run_directory = tmp_path / "run"
    options = {f"data.{split}.data_root": tmp_path for split in ("train", "val", "test")}
    options |= {"model.centres": "(16,8)", "save_path": run_directory, "enable_wandb": False}
    script("train", f"configs/{config_name}.py", epoch=20, eval_epoch=1, batch_size=3, seed=0, num_worker=1, **options)
    script("test", run_directory / "config.py", weight=run_directory / "model/model_last.pth")

    # Every shape is classified correctly, and Pointcept's class means count each absent class as 0.
    class_mean, training_log = 1 / len(class_names), run_directory / "train.log"
    np.testing.assert_allclose(read_logged_scores(training_log), [[class_mean, class_mean, 1]], atol=LOG_TOLERANCE)
    assert "Testing on model_last" in training_log.read_text()
    for log_path in (training_log, run_directory / "test.log"):
        np.testing.assert_allclose(read_logged_scores(log_path, "mAcc/allAcc"), [[class_mean, 1]], atol=LOG_TOLERANCE)
        assert f"Class_0 - {class_names[0]} Result: iou/accuracy 1.0000\n" in log_path.read_text()
