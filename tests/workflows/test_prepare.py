import json
import runpy
from pathlib import Path

import laspy
import numpy as np
import pytest
from rich.progress import Progress
from support.files import MAP_ORIGIN, create_ply_fields, generate_scan, list_names, write_las, write_ply
from support.processes import run_cli

from retrofpn_plugin import InputError
from retrofpn_plugin.data.layouts import open_dataset
from retrofpn_plugin.workflows.prepare import prepare_dataset

NO_PROGRESS = Progress(disable=True)
SPECIAL_CHARACTER_NAME = "it's \"tall\" \\ é'); import os #"


def read_map_coordinates(split_directory):
    return [np.load(scene / "coord.npy") + np.load(scene / "origin.npy") for scene in split_directory.iterdir()]


def test_scans_of_one_site_are_split_by_area_without_losing_precision(tmp_path):
    first, second = generate_scan(0), generate_scan(1)
    paths = [write_las(tmp_path / "a.las", *first), write_ply(tmp_path / "b.ply", create_ply_fields(*second))]
    prepare_dataset(paths, tmp_path / "set", NO_PROGRESS)
    train_coord = np.concatenate(read_map_coordinates(tmp_path / "set/train"))
    val_scenes = read_map_coordinates(tmp_path / "set/val")
    coord, expected_coord = np.concatenate([train_coord, *val_scenes]), np.concatenate([first.coord, second.coord])
    np.testing.assert_allclose(np.sort(coord, 0), np.sort(expected_coord, 0), atol=1e-4, rtol=0)
    assert 0.1 < sum(map(len, val_scenes)) / len(coord) < 0.3
    for val_coord in val_scenes:
        is_in_bounds = (train_coord > val_coord.min(0)) & (train_coord < val_coord.max(0))
        assert not is_in_bounds[:, :2].all(1).any()


def test_command_names_merges_and_ignores_classes(tmp_path):
    path, root = write_las(tmp_path / "a.las", *generate_scan()), tmp_path / "le jeu é"
    options = ["--class", f"{SPECIAL_CHARACTER_NAME}=21,6", "--ignore", "20"]
    assert SPECIAL_CHARACTER_NAME in run_cli("prepare", path, "-o", root, *options, COLUMNS="200").stdout
    dataset = open_dataset(root)
    assert dataset.class_names == ["ground", "high vegetation", SPECIAL_CHARACTER_NAME]
    assert dataset.class_codes == [2, 5, 21]
    segment = np.concatenate([load_scene().segment for load_scene in [*dataset.train, *dataset.val]])
    expected_counts = [np.isin(generate_scan().codes, codes).sum() for codes in (20, 2, 5, (6, 21))]
    assert np.bincount(segment + 1).tolist() == expected_counts
    config = runpy.run_path(str(root / "baseline.py"))
    assert config["data"]["names"] == dataset.class_names
    strength_range = (0, pytest.approx(np.quantile(generate_scan().intensity, 0.99)))
    conventions = dict(version=2, strength_range=strength_range, has_noise_class=False)
    assert config["prepared"] == dict(format_version=2, class_codes=[2, 5, 21], conventions=conventions)
    assert config["data"]["train"]["transform"][-1]["feat_keys"] == ["relief", "strength", "color", "constant"]
    assert config["model"]["backbone"]["in_channels"] == 6
    assert json.loads((root / "dataset.json").read_text())["format_version"] == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(class_options=["a=99"]), "No point has a code"),
        (dict(ignore_options=["2,5,6,20"]), "1 classes"),
        (dict(label_field="intensity"), "Check --label"),
        (dict(units="yards"), "--units yards"),
        (dict(split_by="room"), "--split takes area or file"),
    ],
)
def test_invalid_option_creates_no_output(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        prepare_dataset([write_las(tmp_path / "a.las", *generate_scan())], tmp_path / "set", NO_PROGRESS, **options)
    assert list_names(tmp_path) == ["a.las"]


def test_non_empty_output_directory_is_rejected(tmp_path):
    with pytest.raises(InputError, match="already exists"):
        prepare_dataset([write_las(tmp_path / "a.las", *generate_scan())], tmp_path, NO_PROGRESS)


def test_split_by_file_keeps_each_room_in_one_scene(tmp_path):
    rooms = [
        room._replace(coord=room.coord - MAP_ORIGIN) for room in (generate_scan(0), generate_scan(1), generate_scan(2))
    ]
    paths = [write_ply(tmp_path / f"{index}.ply", create_ply_fields(*room)) for index, room in enumerate(rooms)]
    with pytest.raises(InputError, match="--split file"):
        prepare_dataset(paths, tmp_path / "set", NO_PROGRESS)
    assert prepare_dataset(paths, tmp_path / "set", NO_PROGRESS, split_by="file").scene_counts == dict(train=2, val=1)
    point_counts = [len(np.load(path)) for path in tmp_path.glob("set/*/*/coord.npy")]
    assert sorted(point_counts) == sorted(len(room.coord) for room in rooms)


def test_no_scene_spans_two_distant_sites(tmp_path):
    distant_scan = generate_scan(1, stride=9)
    distant_scan.coord[:, 0] += 3e5
    paths = [write_las(tmp_path / "a.las", *generate_scan(0)), write_las(tmp_path / "b.las", *distant_scan)]
    prepare_dataset(paths, tmp_path / "set", NO_PROGRESS)
    assert max(np.abs(np.load(path)).max() for path in tmp_path.glob("set/*/*/coord.npy")) < 30


@pytest.mark.parametrize("output_name", [".", "../link", "../empty", "new/.."])
def test_empty_directory_is_filled_and_not_replaced(tmp_path, monkeypatch, output_name):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    monkeypatch.chdir(tmp_path / "empty")
    prepare_dataset([write_las(tmp_path / "a.las", *generate_scan(stride=20))], Path(output_name), NO_PROGRESS)
    assert list_names(Path()) == ["baseline.py", "dataset.json", "retrofpn.py", "train", "val"]
    assert (tmp_path / "link").is_symlink()


@pytest.mark.parametrize(
    ("output_name", "message"), [("file", "already exists"), ("file/set", "not a directory"), ("{{a}}", "expands")]
)
def test_invalid_output_is_rejected_before_the_inputs_are_read(tmp_path, output_name, message):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=message):
        prepare_dataset([tmp_path / "absent.las"], tmp_path / output_name, NO_PROGRESS)


def test_total_point_count_is_checked_before_any_file_is_loaded(tmp_path, monkeypatch):
    scan = generate_scan(stride=20)
    paths = [write_las(tmp_path / name, *scan) for name in ("a.las", "b.las")]
    monkeypatch.setattr("retrofpn_plugin.data.io.registry.MAX_POINTS", len(scan.coord))
    monkeypatch.delattr("retrofpn_plugin.workflows.prepare.read_labelled_scans")
    with pytest.raises(InputError, match="in total, over the limit"):
        prepare_dataset(paths, tmp_path / "set", NO_PROGRESS)


def write_noisy_scan(path):
    """Write `generate_scan()` after four bright points: withheld, class 7, class 18, and unflagged but 30 m too low."""
    scan = generate_scan()
    coord = scan.coord[0] + np.array([(0, 0, -0.4), (0, 0, -30), (0, 0, 9), (1, 0, -30)])
    extra = (coord, [2, 7, 18, 2], scan.color[:4], np.full(4, 65535))
    las = laspy.read(write_las(path, *map(np.concatenate, zip(extra, scan, strict=True))))
    las.withheld = np.arange(len(las.points)) == 0
    las.write(path)
    return path


def test_noise_and_stray_points_do_not_change_the_data_set(tmp_path):
    prepare_dataset([write_las(tmp_path / "a.las", *generate_scan())], tmp_path / "clean", NO_PROGRESS)
    summary = prepare_dataset([write_noisy_scan(tmp_path / "a.las")], tmp_path / "noisy", NO_PROGRESS)
    assert (summary.flagged_count, summary.stray_count) == (3, 1)
    for name in ("dataset.json", "baseline.py"):
        assert (tmp_path / "noisy" / name).read_text() == (tmp_path / "clean" / name).read_text()
    for path in (tmp_path / "clean").glob("*/*/*.npy"):
        noisy_path = tmp_path / "noisy" / path.relative_to(tmp_path / "clean")
        np.testing.assert_allclose(np.load(noisy_path), np.load(path), atol=1e-5, rtol=0)


def test_noise_class_that_is_named_is_kept(tmp_path):
    path = write_noisy_scan(tmp_path / "a.las")
    summary = prepare_dataset([path], tmp_path / "set", NO_PROGRESS, class_options=["pole=7"])
    assert (summary.flagged_count, summary.stray_count) == (2, 0)
    dataset = open_dataset(tmp_path / "set")
    assert (dataset.class_codes, dataset.conventions.has_noise_class) == ([2, 5, 6, 7, 20, 21], True)


@pytest.mark.parametrize(("dark_intensity", "warning_count"), [(1000, 0), (125, 1)])
def test_adjacent_files_share_one_intensity_scale(tmp_path, dark_intensity, warning_count):
    scan = generate_scan(stride=20)
    bright = scan._replace(intensity=np.resize([dark_intensity, 4000], len(scan.coord)))
    dark = scan._replace(coord=scan.coord + (20, 0, 0), intensity=np.full(len(scan.coord), dark_intensity))
    paths = [write_las(tmp_path / "bright.las", *bright), write_las(tmp_path / "dark.las", *dark)]
    summary = prepare_dataset(paths, tmp_path / "set", NO_PROGRESS)
    assert ["dark.las" in warning for warning in summary.warnings] == [True] * warning_count
    strength = np.concatenate([np.load(path) for path in tmp_path.glob("set/*/*/strength.npy")])
    assert np.unique(strength).tolist() == [dark_intensity / 4000, 1]
    assert open_dataset(tmp_path / "set").conventions.strength_range == (0, 4000)
