"""The `predict` command: labels a user's files, and resumes after an interruption."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from rich.progress import Progress

from ..data.io import PointCloudFile, check_point_counts, get_file_format, open_point_cloud, read_header
from ..data.io.las import NOISE_CODES
from ..host.fast_import import accelerate_host_import
from ..runs.predictor import Prediction, Predictor
from ..utils.atomic import OutputExistsError, get_file_signature, refuse_existing, stage_output
from ..utils.errors import InputError
from ..utils.outputs import check_writable_file
from ..utils.resume_markers import ResumeMarkers


def predict_files(
    run_directory: Path,
    input_paths: Sequence[Path],
    output_path: Path,
    progress: Progress,
    units: str | None = None,
    overwrite_classification: bool = False,
    tile_points: int | None = None,
    intensity_scale: float = 1.0,
    allow_unfinished: bool = False,
) -> Iterator[tuple[Path, Sequence[str] | None]]:
    """Write a copy of each input file with a run's predictions added.

    Args:
        run_directory: A segmentation run of Pointcept or of the demo.
        input_paths: Point cloud files.
        output_path: A directory or, for one input, a file path.
        progress: Displays the progress of inference.
        units: The value of --units, or None for the units that each file declares.
        overwrite_classification: Also store the predictions in the LAS classification field.
        tile_points: The maximum number of points per tile, or None for the predictor's default.
        intensity_scale: The factor that converts the files' intensity to the range of the training scans.
        allow_unfinished: Accept a run whose training stopped before its last epoch.

    Yields:
        Each output path once it is complete, with the names of the fields that were written, or with None if an
        interrupted call already wrote it from the same input, checkpoint and options.
    """
    # A glob such as runs/retrofpn-seed0-* can match two runs, of which the second is parsed as an input.
    if directories := [path for path in input_paths if path.is_dir()]:
        raise InputError(f"{directories[0]} is a directory. Pass one run, followed by the files to label.")
    if not 0 < intensity_scale < np.inf:
        raise InputError(f"--intensity-scale {intensity_scale} must be positive and finite.")
    targets = _get_output_paths(input_paths, output_path)
    if overwrite_classification:
        _check_classification_support(input_paths)
    # Checked before the slow model load. Only an output with a marker needs the checkpoint's signature.
    refuse_existing(*(target for target in targets if not ResumeMarkers.has_marker(target)))
    check_point_counts(input_paths)  # first, because the format check of a waveform file reads its points
    jobs = list(zip(input_paths, targets, strict=True))
    for source, target in jobs:
        check_writable_file(target)
        read_header(source).check_output_format(target)

    with accelerate_host_import():
        predictor = Predictor(run_directory, allow_unfinished=allow_unfinished)
    if overwrite_classification:
        for source in input_paths:
            read_header(source).check_class_codes(predictor.class_codes)
    checkpoint = predictor.weights
    options = (units, overwrite_classification, tile_points, intensity_scale)
    markers = ResumeMarkers(str(checkpoint.resolve()), get_file_signature(checkpoint), *options)
    complete_targets = {target for source, target in jobs if markers.is_up_to_date(source, target)}
    refuse_existing(*(target for target in targets if target not in complete_targets))

    for source, target in jobs:
        if target in complete_targets:
            yield target, None
            continue
        file = open_point_cloud(source)
        labels, confidence = _predict_file(predictor, file, units, tile_points, intensity_scale, progress)
        if overwrite_classification and not predictor.has_noise_class:
            is_noise_class = _find_noise_class_points(file)
            labels[is_noise_class] = file.read_labels(None)[is_noise_class]
        try:
            with stage_output(target) as staging_path:
                field_names = file.write_predictions(staging_path, labels, confidence, overwrite_classification)
                markers.write_marker(source, target, staging_path)
        except OutputExistsError:
            markers.remove_markers([target])
            raise
        yield target, field_names
    markers.remove_markers(targets)


def _predict_file(
    predictor: Predictor,
    file: PointCloudFile,
    units: str | None,
    tile_points: int | None,
    intensity_scale: float,
    progress: Progress,
) -> Prediction:
    coord = file.read_coordinates(units)
    assets = {key: file.read_asset(key) for key in predictor.needs}
    if (strength := assets.get("strength")) is not None:
        assets["strength"] = strength * intensity_scale
    noise = file.noise & ~_find_noise_class_points(file) if predictor.has_noise_class else file.noise
    try:
        return predictor(coord, **assets, noise=noise, tile_points=tile_points, progress=progress)
    except InputError as error:
        raise InputError(f"{file.path}: {error}") from error


def _find_noise_class_points(file: PointCloudFile) -> np.ndarray:
    """Return the [N] mask of the points whose standard classification is one of NOISE_CODES."""
    if file.classification_field is None:
        return np.zeros_like(file.noise)
    return np.isin(file.read_field(file.classification_field), NOISE_CODES)


def _get_output_paths(input_paths: Sequence[Path], output_path: Path) -> list[Path]:
    if len(input_paths) == 1 and output_path.suffix and not output_path.is_dir():
        suffixes = get_file_format(input_paths[0]).output_suffixes
        if output_path.suffix.lower() not in suffixes:
            raise InputError(
                f"{input_paths[0].name} can be written as {' or '.join(suffixes)}, not {output_path.suffix}. "
                f"If {output_path} is meant as a directory, create it first."
            )
        return [output_path]
    names = [get_file_format(path).get_output_name(path) for path in input_paths]
    if len({name.lower() for name in names}) < len(names):
        raise InputError("Two inputs have the same file name, so their outputs would collide. Label them separately.")
    return [output_path / name for name in names]


def _check_classification_support(input_paths: Sequence[Path]) -> None:
    for path in input_paths:
        if get_file_format(path).classification_field is None:
            raise InputError(f"--classification applies only to LAS and LAZ files, not to {path}.")
