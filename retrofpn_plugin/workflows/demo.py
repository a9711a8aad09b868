"""`retrofpn demo`: train KPFCNN with and without Retro-FPN, from the same backbone weights and on the same batches."""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from rich.progress import Progress

from ..data.layouts import open_dataset
from ..data.preprocessing import Preprocessing, choose_grid_size, collate_samples
from ..data.scenes import Dataset
from ..data.synthetic.scenes import generate_dataset
from ..report import page  # noqa: F401  (write_report imports it lazily; a missing plotly must fail before training)
from ..report.visualisation import draw_labels, write_labelled_cloud
from ..runs.records import VIEW_FILE, SegmentationRecord
from ..runs.standalone_model import compute_scene_view, save_run
from ..runs.training.datasets import check_validation_scenes
from ..runs.training.losses import build_segmentation_loss
from ..runs.training.segmentation import VARIANTS, TrainedSegmentor, train_segmentor
from ..utils.atomic import publish_pending_outputs, refuse_existing, stage_outputs
from ..utils.device import get_default_device
from ..utils.errors import InputError
from ..utils.outputs import check_writable_directory
from .report import write_report

IMAGE_FILE = "predictions.png"
LABELLED_CLOUD_FILE = "labelled.ply"
REPORT_FILE = "report.html"


def choose_output_directory(out: Path | None) -> Path:
    """Return `out`, or if it is None the first of runs/demo, runs/demo-2, ... that does not exist.

    Raises:
        InputError: If it is not writable, or holds the output of an earlier demo. An interrupted save is completed
            first.
    """
    if out is None:
        names = itertools.chain(["demo"], (f"demo-{number}" for number in itertools.count(2)))
        out = next(path for name in names if not os.path.lexists(path := Path("runs", name)))
    check_writable_directory(out)
    if publish_pending_outputs(out):
        raise InputError(
            f"An earlier demo was interrupted while saving. Its runs are now in {out}: pass that to retrofpn report."
        )
    refuse_existing(*(out / name for name in [*VARIANTS, IMAGE_FILE, LABELLED_CLOUD_FILE, REPORT_FILE]))
    return out


def load_dataset(root: Path | None) -> Dataset:
    """Return the data set in the directory `root`, or generated scenes if it is None."""
    return generate_dataset() if root is None else open_dataset(root)


def run_demo(
    dataset: Dataset, steps: int, seed: int, grid_size: float | None, out: Path, progress: Progress
) -> dict[str, SegmentationRecord]:
    """Train and evaluate both variants, then write their runs, an image, a labelled point cloud and a report.

    Args:
        dataset: The training and validation scenes.
        steps: The number of optimiser steps per variant.
        seed: Determines the initial weights and the batches.
        grid_size: The voxel size. None selects the data set's, or else estimates one from the point spacing.
        out: The output directory, from `choose_output_directory`.
        progress: Receives the progress bars.

    Returns:
        The records of "baseline" and "retrofpn", in that order.

    Raises:
        InputError: If a scene is invalid, a split has no labelled point, or training diverges.
    """
    grid_size = grid_size or dataset.grid_size or choose_grid_size(dataset.train[0]().coord)
    preprocessing = Preprocessing(grid_size, list(dataset.features), dataset.conventions)
    check_validation_scenes(dataset)
    loss = build_segmentation_loss(dataset)
    out.mkdir(parents=True, exist_ok=True)

    results = {
        variant: train_segmentor(variant, dataset, preprocessing, loss, steps, seed, progress) for variant in VARIANTS
    }

    with stage_outputs(out) as staging_directory:
        _write_results(staging_directory, results, dataset, preprocessing)
    write_report([out / variant for variant in VARIANTS], out / REPORT_FILE, None)
    return {variant: result.record for variant, result in results.items()}


def _write_results(
    directory: Path, results: Mapping[str, TrainedSegmentor], dataset: Dataset, preprocessing: Preprocessing
) -> None:
    """Write one run per variant, and the visualisations of the first validation scene."""
    scene = dataset.val[0]()
    predictions = {variant: result.first_prediction for variant, result in results.items()}
    draw_labels(
        directory / IMAGE_FILE, dataset.description, scene.coord, scene.segment, predictions, dataset.class_names
    )
    write_labelled_cloud(
        directory / LABELLED_CLOUD_FILE, scene.coord, scene.segment, predictions["retrofpn"], dataset.class_codes
    )
    batch = collate_samples([preprocessing(scene)[0]], get_default_device())
    for variant, result in results.items():
        save_run(directory / variant, result.record, result.model)
        np.savez_compressed(directory / variant / VIEW_FILE, **compute_scene_view(result.model, batch))
