import json
import shutil

import laspy
import numpy as np
import pytest
import torch
from plyfile import PlyData
from rich.progress import Progress
from support.files import (
    MAP_ORIGIN,
    create_ply_fields,
    edit_las,
    generate_scan,
    list_names,
    patch_file,
    write_las,
    write_ply,
)
from support.formats import FORMAT_1, FORMAT_3
from support.processes import run_cli

from retrofpn_plugin import KPFCNN, InputError, Predictor
from retrofpn_plugin.data.layouts import open_dataset
from retrofpn_plugin.workflows import demo
from retrofpn_plugin.workflows.predict import predict_files
from retrofpn_plugin.workflows.prepare import prepare_dataset

NO_PROGRESS = Progress(disable=True)
STORED_RUN = FORMAT_1 / "demo/retrofpn"
# SemanticKITTI's learning_map_inv, without the unlabelled class.
KITTI_RAW_IDS = np.array([10, 11, 15, 18, 20, 30, 31, 32, 40, 44, 48, 49, 50, 51, 70, 71, 72, 80, 81])


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    prepare_dataset([write_las(directory / "a.laz", *generate_scan(stride=2))], directory / "set", NO_PROGRESS)
    demo.run_demo(open_dataset(directory / "set"), 60, 0, None, directory, NO_PROGRESS)
    return directory / "retrofpn"


@pytest.fixture
def input_paths(tmp_path):
    return [
        write_las(tmp_path / "a.laz", *generate_scan()),
        write_ply(tmp_path / "b.ply", create_ply_fields(*generate_scan())),
    ]


def run_prediction(run_directory, input_paths, output_path, **options):
    return list(predict_files(run_directory, input_paths, output_path, NO_PROGRESS, **options))


def compute_kitti_class_indices(baseline_run, points):
    """Apply a demo's baseline to [N, 4] KITTI points, without the package's preprocessing or predictor."""
    model = KPFCNN(**json.loads((baseline_run / "run.json").read_text())["backbone"]).eval()
    state_dict = torch.load(baseline_run / "model.pth", weights_only=True)["state_dict"]
    model.load_state_dict({key.removeprefix("backbone."): value for key, value in state_dict.items()})
    points = points.astype(np.float64)
    _, first_index, inverse = np.unique(np.floor(points[:, :3] / 0.2), return_index=True, return_inverse=True, axis=0)
    coord, remission = points[first_index, :3], points[first_index, 3]
    feat = np.column_stack([coord[:, 2], remission, np.linalg.norm(coord, axis=1) / 20, np.ones(len(coord))])
    batch = dict(
        coord=torch.tensor(coord - coord.mean(0)).float(),
        feat=torch.tensor(feat).float(),
        offset=torch.tensor([len(coord)]),
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.no_grad():
        logits = model.to(device)({key: values.to(device) for key, values in batch.items()})
    return logits.argmax(1).cpu().numpy()[inverse.ravel()]


def test_kitti_labels_are_raw_ids_of_model_predictions(tmp_path):
    coord, codes, _, intensity = generate_scan(stride=3)
    points = np.column_stack([coord - MAP_ORIGIN, intensity / 4096]).astype("<f4")
    raw_ids = np.array([{2: 40, 5: 70, 6: 50, 20: 10, 21: 80}[code] for code in codes], "<u4")
    for sequence in ("00", "08"):
        for name, values in [("velodyne/0.bin", points), ("labels/0.label", raw_ids)]:
            path = tmp_path / "sequences" / sequence / name
            path.parent.mkdir(parents=True)
            values.tofile(path)
    demo.run_demo(open_dataset(tmp_path), 20, 0, None, tmp_path / "runs", NO_PROGRESS)

    run_prediction(tmp_path / "runs/baseline", [tmp_path / "sequences/08/velodyne/0.bin"], tmp_path / "out")
    expected = KITTI_RAW_IDS[compute_kitti_class_indices(tmp_path / "runs/baseline", points)]
    assert np.bincount(expected).max() < 0.9 * len(expected)  # otherwise a wrong point order could pass
    np.testing.assert_array_equal(np.fromfile(tmp_path / "out/0.label", "<u4"), expected)


def test_predictions_are_deterministic_accurate_and_insensitive_to_tiling(trained_run):
    scans = [generate_scan(seed, stride=2) for seed in range(4)]
    for index, part in enumerate(scans):
        part.coord[:, 0] += 20 * index
    coord, codes, color, strength = map(np.concatenate, zip(*scans, strict=True))
    predictor = Predictor(trained_run)
    untiled, repeated, tiled = (
        predictor(coord, color=color, strength=strength, tile_points=tile_points)
        for tile_points in (10**6, 10**6, 15_000)
    )
    assert all(map(np.array_equal, untiled, repeated))
    accuracy = (untiled.labels == codes).mean()
    assert accuracy > 0.6
    assert (tiled.labels == untiled.labels).mean() > 0.999
    assert 0 < untiled.confidence.min() < untiled.confidence.max() <= 1


def test_each_format_stores_the_predictors_output(trained_run, input_paths, tmp_path):
    run_cli("predict", trained_run, *input_paths, "-o", tmp_path / "out")
    run_prediction(trained_run, input_paths[:1], tmp_path / "single.las", overwrite_classification=True)

    coord, _, color, strength = generate_scan()
    predictor = Predictor(trained_run)
    las_output, ply_output = laspy.read(tmp_path / "out/a.laz"), PlyData.read(tmp_path / "out/b.ply")["vertex"]
    for output, input_coord in [(las_output, laspy.read(input_paths[0]).xyz), (ply_output, coord)]:
        expected = predictor(input_coord, color=color, strength=strength)
        np.testing.assert_array_equal(output["prediction"], expected.labels)
        np.testing.assert_allclose(output["confidence"], expected.confidence, atol=1e-4)
    assert (ply_output["prediction"] == las_output.prediction).mean() > 0.99
    np.testing.assert_array_equal(laspy.read(tmp_path / "single.las").classification, las_output.prediction)


@pytest.mark.parametrize(
    ("output_name", "message"),
    [("a.las", "already exists"), (".", "already exists"), ("b.ply", r"\.las or \.laz"), ("b.las", "red, green, blue")],
)
def test_invalid_request_creates_no_output(trained_run, tmp_path, output_name, message):
    path = write_las(tmp_path / "a.las", *generate_scan(), point_format=6)
    with pytest.raises(InputError, match=message):
        run_prediction(trained_run, [path], tmp_path / output_name)
    assert list_names(tmp_path) == ["a.las"]


@pytest.mark.parametrize(
    ("second_input", "options", "message"),
    [
        ("c.las", {}, r"c\.las is not a file"),
        ("a.laz", {}, "same file name"),
        ("b.ply", dict(overwrite_classification=True), r"only to LAS and LAZ files, not to .*b\.ply"),
        (FORMAT_1 / "demo/baseline", {}, r"baseline is a directory\. Pass one run"),
    ],
)
def test_all_inputs_are_checked_before_any_is_labelled(input_paths, tmp_path, second_input, options, message):
    with pytest.raises(InputError, match=message):
        run_prediction(STORED_RUN, [input_paths[0], tmp_path / second_input], tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_resumes_after_corrupt_input_is_repaired(input_paths, tmp_path):
    ply_content = input_paths[1].read_bytes()
    input_paths[1].write_bytes(ply_content[:-100])
    with pytest.raises(InputError, match=r"b\.ply"):
        run_prediction(STORED_RUN, input_paths, tmp_path / "out")
    input_paths[1].write_bytes(ply_content)
    results = run_prediction(STORED_RUN, input_paths, tmp_path / "out")
    assert results == [(tmp_path / "out/a.laz", None), (tmp_path / "out/b.ply", ["prediction", "confidence"])]
    assert len(laspy.read(tmp_path / "out/a.laz").prediction) == len(generate_scan().coord)
    with pytest.raises(InputError, match="already exists"):
        run_prediction(STORED_RUN, input_paths, tmp_path / "out")


@pytest.mark.parametrize("modified_name", ["a.laz", "out/a.laz", "run/model.pth"])
def test_resume_rejects_stale_output(input_paths, tmp_path, modified_name):
    run_directory = shutil.copytree(STORED_RUN, tmp_path / "run")
    next(predict_files(run_directory, input_paths, tmp_path / "out", NO_PROGRESS))
    with (tmp_path / modified_name).open("ab") as file:
        file.write(b"\0")
    with pytest.raises(InputError, match="already exists"):
        run_prediction(run_directory, input_paths, tmp_path / "out")


def test_output_path_that_aliases_input_is_rejected(tmp_path):
    path = write_las(tmp_path / "a.las", *generate_scan())
    content = path.read_bytes()
    with pytest.raises(InputError, match="already exists"):
        run_prediction(STORED_RUN, [path], tmp_path / "new/../a.las", overwrite_classification=True)
    assert path.read_bytes() == content
    assert list_names(tmp_path) == ["a.las"]


def test_file_created_during_inference_is_not_replaced(input_paths, tmp_path, monkeypatch):
    output_path, original_call = tmp_path / "out.laz", Predictor.__call__

    def create_file_and_predict(*args, **kwargs):
        output_path.write_text("user")
        return original_call(*args, **kwargs)

    monkeypatch.setattr(Predictor, "__call__", create_file_and_predict)
    with pytest.raises(InputError, match=r"out\.laz was created while this command ran"):
        run_prediction(STORED_RUN, input_paths[:1], output_path)
    assert output_path.read_text() == "user"
    assert list_names(tmp_path) == ["a.laz", "b.ply", "out.laz"]


@pytest.mark.parametrize("run_directory", [STORED_RUN, FORMAT_3 / "demo"])
def test_withheld_and_noise_points_stay_in_the_output_without_changing_others(run_directory, tmp_path):
    scan = generate_scan()
    extra = (scan.coord[0] - np.array([(0, 0, 1), (0, 0, 30), (0, 0, -9)]), [2, 7, 18], scan.color[:3], [9, 9, 9])
    las = laspy.read(write_las(tmp_path / "noisy.las", *map(np.concatenate, zip(extra, scan, strict=True))))
    las.withheld = np.arange(len(las.points)) == 0
    las.write(tmp_path / "noisy.las")
    paths = [write_las(tmp_path / "clean.las", *scan), tmp_path / "noisy.las"]
    run_prediction(run_directory, paths, tmp_path / "out", overwrite_classification=True)
    expected, output = (laspy.read(tmp_path / "out" / path.name) for path in paths)
    np.testing.assert_array_equal(output.prediction[3:], expected.prediction)
    np.testing.assert_allclose(output.confidence[3:], expected.confidence, atol=1e-4)
    assert list(output.classification[1:3]) == [7, 18]


def test_intensity_scale_converts_another_scanners_range(tmp_path):
    scan = generate_scan()
    for factor in (1, 8):
        path = write_las(tmp_path / f"{factor}.las", *scan._replace(intensity=scan.intensity * factor))
        run_prediction(FORMAT_3 / "demo", [path], tmp_path / "out", intensity_scale=1 / factor)
    np.testing.assert_array_equal(*(laspy.read(path).confidence for path in tmp_path.glob("out/*.las")))


def test_outputs_and_headers_are_checked_before_the_run_is_opened(input_paths, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="not a directory"):
        run_prediction(tmp_path / "absent", input_paths, input_paths[0] / "out")
    monkeypatch.setattr("retrofpn_plugin.data.io.registry.MAX_POINTS", 10)
    with pytest.raises(InputError, match="over the limit of 10"):
        run_prediction(tmp_path / "absent", input_paths, tmp_path / "out")


def test_unwritable_output_format_of_any_input_is_refused_before_the_run_is_opened(input_paths, tmp_path):
    scan = generate_scan()
    path = edit_las(write_las(tmp_path / "c.las", *scan, point_format=9), scanner_channel=scan.intensity % 2)
    with pytest.raises(InputError, match="several scanner channels"):
        run_prediction(tmp_path / "absent", [path], tmp_path / "out.laz")
    with pytest.raises(InputError, match="no COPC index"):
        run_prediction(tmp_path / "absent", input_paths[:1], tmp_path / "out.copc.laz")
    path = patch_file(write_las(tmp_path / "d.las", *scan, "1.3", 4), 25, "B", 2)
    with pytest.raises(InputError, match=r"d\.las has point format 4"):
        run_prediction(tmp_path / "absent", [*input_paths, path], tmp_path / "out")


def test_class_codes_are_checked_for_every_input_before_any_is_labelled(input_paths, tmp_path):
    record_path = shutil.copytree(STORED_RUN, tmp_path / "run") / "run.json"
    record = json.loads(record_path.read_text())
    record["class_codes"][-1] = 64
    record_path.write_text(json.dumps(record))
    paths = [input_paths[0], write_las(tmp_path / "legacy.las", *generate_scan(), "1.2", 3)]
    with pytest.raises(InputError, match=r"legacy\.las stores 0 to 31"):
        run_prediction(tmp_path / "run", paths, tmp_path / "out", overwrite_classification=True)
    assert not (tmp_path / "out").exists()
