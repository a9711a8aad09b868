"""Labels point clouds with a trained run, tile by tile."""

import dataclasses
import functools
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.progress import Progress

from ..data import tiling
from ..data.features import GROUND_COLUMN_VOXELS
from ..data.neighbours import find_nearest_rows
from ..data.scenes import ASSET_WIDTHS, Scene
from ..data.strays import find_outlying_strays, find_stray_points
from ..utils.errors import InputError
from .discovery import open_run

DEFAULT_TILE_POINTS = 300_000
MAX_BLOCK_POINTS = 3_000_000  # keeps a room in one block, because a block's extent determines the scene's centre
MAX_BLOCK_VALUES = 2**26  # bounds a block's [points, classes] probabilities
BLOCK_MARGIN_VOXELS = tiling.MARGIN_VOXELS + 3 * GROUND_COLUMN_VOXELS  # a tile's context, and that of its `relief`
_ASSET_DESCRIPTIONS = dict(
    strength="strength (intensity)", color="color (red, green, blue)", normal="normal (nx, ny, nz)"
)
_logger = logging.getLogger(__name__)


class Prediction(NamedTuple):
    """The result of calling a `Predictor`.

    Attributes:
        labels: [N] int32 class codes.
        confidence: [N] float32 probability of each predicted label, or 1 / class count for a noise or stray point.
    """

    labels: np.ndarray
    confidence: np.ndarray


class Predictor:
    """Labels points with a run's last checkpoint and its preprocessing, without augmentation.

    The model runs on the GPU if there is one. Only tensors are loaded from the checkpoint. A Pointcept run also
    needs a Pointcept checkout, and its `config.py` is executed, so load only runs that you trust.

    Args:
        run: The directory of a segmentation run, from Pointcept or from `retrofpn demo`.
        allow_unfinished: Accept a run whose training stopped before its last epoch.

    Attributes:
        weights: The path of the loaded checkpoint.
        class_names: The name of each predicted class.
        class_codes: The label value of each predicted class, in the order of `class_names`.
        needs: The per-point arguments that a call requires, out of "strength", "color" and "normal".
        has_noise_class: Whether LAS class 7 or 18 is one of the classes, so that such points are not `noise`.

    Raises:
        InputError: If `run` is not a segmentation run, is unfinished or corrupt, has non-finite weights, or has
            a newer format.
    """

    def __init__(self, run: str | os.PathLike, *, allow_unfinished: bool = False) -> None:
        opened_run = open_run(Path(run))
        if not opened_run.checkpoint.is_file():
            raise InputError(
                f"{run} has no checkpoint: {opened_run.checkpoint} does not exist. Its training stopped before the "
                "first one was saved, or the run was copied without it."
            )
        self._segmenter = opened_run.load_model()
        if self._segmenter.stopped_epoch and not allow_unfinished:
            epoch, epoch_count = self._segmenter.stopped_epoch
            raise InputError(
                f"{run} is unfinished: its checkpoint is from epoch {epoch} of {epoch_count}. Resume its training, or "
                "pass --allow-unfinished (in Python, allow_unfinished=True)."
            )
        self.weights: Path = opened_run.checkpoint
        self.class_names: list[str] = self._segmenter.class_names
        self.class_codes: list[int] = self._segmenter.class_codes
        self.needs: list[str] = [key for key in ASSET_WIDTHS if key in self._segmenter.features]
        # Format 1 of `prepare` made a class, with its ASPRS name, of each noise code.
        has_noise_name = not {"low noise", "high noise"}.isdisjoint(self.class_names)
        self.has_noise_class: bool = self._segmenter.conventions.has_noise_class or has_noise_name

    def __call__(
        self,
        coord: np.ndarray,
        *,
        strength: np.ndarray | None = None,
        color: np.ndarray | None = None,
        normal: np.ndarray | None = None,
        noise: np.ndarray | None = None,
        tile_points: int | None = None,
        progress: Progress | None = None,
    ) -> Prediction:
        """Label every point. A per-point argument that is not in `needs` is ignored.

        Points in `noise`, and stray points below the ground or far from the rest, do not affect any other point. Each
        gets the label of the nearest other point. Strays are excluded for a run on a prepared data set, and for an
        indoor config if they enlarge the bounding box.

        Args:
            coord: [N, 3] coordinates in metres, with any origin.
            strength: [N] or [N, 1] intensity, in the range of the training scans, or as fractions from 0 to 1.
            color: [N, 3] RGB from 0 to 255.
            normal: [N, 3] unit normals.
            noise: [N] boolean mask of the points that are known to be noise, such as withheld ones.
            tile_points: The number of points per tile; lower it to save memory. Defaults to 300,000, or to
                3,000,000 for a model whose features include positions relative to the scene's centre.
            progress: A rich progress display, to which a task is added for the duration of the call.

        Returns:
            `labels` [N] in `class_codes` and `confidence` [N], in the order of `coord`.

        Raises:
            InputError: If an argument in `needs` is None, an array has the wrong shape or a non-finite value, or
                the model returns a non-finite logit.
        """
        if tile_points and tile_points < 0:
            raise InputError(f"tile_points={tile_points} must be positive.")
        scene = self._create_scene(coord, dict(strength=strength, color=color, normal=normal))
        is_input = self._select_model_inputs(scene.coord, noise)
        inputs = self._scale_strength(scene.select_points(is_input))
        class_indices, confidence = self._predict_blocks(inputs, tile_points, progress or Progress(disable=True))

        point_count, class_codes = len(scene.coord), np.array(self.class_codes, np.int32)
        prediction = Prediction(np.empty(point_count, np.int32), np.full(point_count, 1 / len(class_codes), np.float32))
        prediction.labels[is_input], prediction.confidence[is_input] = class_codes[class_indices], confidence
        nearest_rows = find_nearest_rows(scene.coord[~is_input], inputs.coord)
        prediction.labels[~is_input] = class_codes[class_indices[nearest_rows]]
        return prediction

    def _create_scene(self, coord: np.ndarray, arguments: Mapping[str, np.ndarray | None]) -> Scene:
        """Validate the coordinates and the required assets, and return them with each asset as float32 [N, width]."""
        assets = {}
        for key in self.needs:
            if arguments[key] is None:
                raise InputError(f"The model was trained with {_ASSET_DESCRIPTIONS[key]}, and these points have none.")
            values = np.asarray(arguments[key], np.float32)
            assets[key] = values[:, None] if values.ndim == 1 else values
            if assets[key].shape[1:] != (ASSET_WIDTHS[key],):
                raise InputError(f"{key} must have the shape [N, {ASSET_WIDTHS[key]}], not {list(values.shape)}.")
        coord = np.require(coord, np.float64, ["C", "W"])
        return Scene("The cloud", coord, np.zeros(len(coord), np.int8), assets)

    def _select_model_inputs(self, coord: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
        """Return the [N] mask of the points that are neither flagged in `noise` nor stray. At least one is true."""
        is_input = np.ones(len(coord), bool)
        if noise is not None:
            noise = np.asarray(noise)
            if noise.shape != is_input.shape or not np.isin(noise, (0, 1)).all():
                raise InputError(f"noise must be a boolean mask of shape [{len(coord)}], not {list(noise.shape)}.")
            if not noise.all():
                is_input = noise == 0
        if self._segmenter.conventions.excludes_strays or self._segmenter.is_centred_on_bounds:
            find_strays = find_stray_points if self._segmenter.conventions.excludes_strays else find_outlying_strays
            unflagged_coord = coord if is_input.all() else coord[is_input]
            is_input[is_input.copy()] = ~find_strays(unflagged_coord, self._segmenter.grid_size)
        return is_input

    def _scale_strength(self, scene: Scene) -> Scene:
        if (strength := scene.assets.get("strength")) is None:
            return scene
        if mismatch := self._segmenter.conventions.describe_strength_mismatch(strength):
            _logger.warning(f"Check this scan: {mismatch} If its scanner has another range, pass --intensity-scale.")
        return dataclasses.replace(scene, assets=scene.assets | dict(strength=self._segmenter.scale_strength(strength)))

    def _predict_blocks(
        self, scene: Scene, tile_points: int | None, progress: Progress
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the [N] class indices and their probabilities.

        A block is preprocessed as a whole, and its bounds do not depend on `tile_points`.
        """
        segmenter, point_count = self._segmenter, len(scene.coord)
        default_tile_points = MAX_BLOCK_POINTS if segmenter.uses_centred_coordinates else DEFAULT_TILE_POINTS
        block_points = int(np.clip(MAX_BLOCK_VALUES // len(self.class_codes), default_tile_points, MAX_BLOCK_POINTS))
        class_indices, confidence = np.empty(point_count, np.int16), np.empty(point_count, np.float32)
        task = progress.add_task("Labelling", total=point_count)

        def advance_progress(target_count: int, fraction: float) -> None:
            progress.advance(task, fraction * target_count)

        margin = BLOCK_MARGIN_VOXELS * segmenter.grid_size
        for rows, inside in tiling.split_into_tiles(scene.coord, block_points, margin):
            probabilities = segmenter.predict_probabilities(
                self._localise_coordinates(scene.coord[rows]),
                {key: values[rows] for key, values in scene.assets.items()},
                tile_points or default_tile_points,
                inside,
                functools.partial(advance_progress, int(inside.sum())),
            )
            class_indices[rows[inside]] = probabilities.argmax(1)
            confidence[rows[inside]] = probabilities.max(1).clip(0, 1)
        progress.remove_task(task)
        return class_indices, confidence

    def _localise_coordinates(self, coord: np.ndarray) -> np.ndarray:
        """Convert [N, 3] coordinates to float32 as `prepare` did, so that each keeps its voxel."""
        origin = tiling.compute_local_origin(coord, self._segmenter.grid_size)
        if self._segmenter.conventions.has_fixed_grid:
            return tiling.localise_coordinates(coord, origin, self._segmenter.grid_size)
        return (coord - origin).astype(np.float32)
