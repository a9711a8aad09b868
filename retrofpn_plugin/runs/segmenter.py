"""A loaded segmentation model, as `Run.load_model` returns it."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..data.conventions import InputConventions
from ..data.fragments import Fragments
from ..data.tiling import MARGIN_VOXELS, split_into_tiles
from ..utils.errors import InputError

if TYPE_CHECKING:
    from torch import nn

MAX_TILE_EXTENT_VOXELS = 2**15  # Point Transformer V3 serialises voxel coordinates of at most 16 bits


@dataclass(frozen=True)
class Segmenter:
    """A trained network together with its preprocessing.

    Attributes:
        class_names: The name of each predicted class.
        class_codes: The label value of each predicted class in the user's files.
        features: The input feature keys, such as "coord" and "color".
        grid_size: The voxel size in metres.
        model: Maps a batch to `seg_logits`. It is on the default device, in evaluation mode.
        create_fragments: Maps float32 coord [N, 3] and per-point assets by key to the model's inputs.
        conventions: Those of the training data.
        scale_strength: Maps a file's intensity [N, 1] to the range used in training.
        enter_context: Returns the context in which `create_fragments` and `model` must run.
        uses_centred_coordinates: Whether the features include positions relative to the scene's centre.
        is_centred_on_bounds: Whether `create_fragments` positions a scene by its bounding box, as indoor configs do.
        stopped_epoch: The checkpoint's epoch and the schedule's length, if training stopped early.
    """

    class_names: list[str]
    class_codes: list[int]
    features: Sequence[str]
    grid_size: float
    model: "nn.Module"
    create_fragments: Callable[[np.ndarray, dict[str, np.ndarray]], Fragments]
    conventions: InputConventions
    scale_strength: Callable[[np.ndarray], np.ndarray]
    enter_context: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext
    uses_centred_coordinates: bool = False
    is_centred_on_bounds: bool = False
    stopped_epoch: tuple[int, int] | None = None

    def predict_probabilities(
        self,
        coord: np.ndarray,
        assets: dict[str, np.ndarray],
        tile_points: int | None = None,
        is_target: np.ndarray | None = None,
        report_progress: Callable[[float], None] = lambda fraction: None,
    ) -> np.ndarray:
        """Preprocess a scene as a whole, then run the model tile by tile, so that no input depends on the tiles.

        Args:
            coord: [N, 3] float32 coordinates in metres.
            assets: [N, width] arrays in the training range, by key.
            tile_points: The approximate limit on the points per tile, without its margin. By default, N.
            is_target: [N] boolean mask of the T points to predict. The others are context. By default, all true.
            report_progress: Called after each tile, with the fraction of the work that it was.

        Returns:
            [T, class_count] probabilities, averaged over the fragments that contain each point.

        Raises:
            InputError: The model returns NaN or infinity.
        """
        from .tile_inference import TilePredictor  # imports torch, which a report does not need

        margin, max_extent = MARGIN_VOXELS * self.grid_size, MAX_TILE_EXTENT_VOXELS * self.grid_size
        with self.enter_context():
            batches, inverse = self.create_fragments(coord, assets)
            target_rows = inverse if is_target is None else inverse[is_target]
            row_count = max(int(batch["index"].max()) for batch in batches) + 1
            is_target_row = np.bincount(target_rows, minlength=row_count) > 0
            sums = np.zeros((row_count, len(self.class_names)), np.float32)
            for batch in batches:
                tile_predictor, row_index = TilePredictor(self.model, batch), batch["index"].numpy()
                max_voxels = max(1, (tile_points or len(coord)) * len(row_index) // len(coord))
                is_target_voxel = is_target_row[row_index]
                tiles = split_into_tiles(batch["coord"].numpy(), max_voxels, margin, is_target_voxel, max_extent)
                for rows, inside in tiles:
                    logits = tile_predictor.predict_logits(rows)
                    if not logits.isfinite().all():
                        raise InputError(
                            "The model returns non-finite logits (NaN or infinity). Its training diverged, or the "
                            "coordinates, colours or normals are far outside the range of its training data."
                        )
                    sums[row_index[rows[inside]]] += logits.softmax(1).cpu().numpy()[inside]
                    report_progress(inside.sum() / is_target_voxel.sum() / len(batches))
        probabilities = sums[target_rows]
        probabilities /= probabilities.sum(1, keepdims=True)
        return probabilities
