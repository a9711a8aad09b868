"""Visualisations of a labelled scene: an image, and a coloured point cloud."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from plyfile import PlyData, PlyElement

from ..utils.atomic import write_buffered

MAX_DRAWN_POINTS = 150_000
MAX_LEGEND_ENTRIES = 40
NEUTRAL_COLOUR = (0.85, 0.85, 0.85, 1)
ERROR_COLOUR = (0.8, 0, 0, 1)


def get_class_colours(class_count: int) -> np.ndarray:
    """Return RGBA colours [class_count, 4] in [0, 1]: tab20's dark shades, then its light ones, repeated cyclically."""
    return matplotlib.colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)])[np.arange(class_count) % 20]


def draw_labels(
    path: Path,
    title: str,
    coord: np.ndarray,
    truth: np.ndarray,
    predictions: Mapping[str, np.ndarray],
    class_names: Sequence[str],
) -> None:
    """Save an image with the ground truth and each prediction in the top row, and their errors in the bottom row.

    Args:
        path: The image file. Its suffix selects the format.
        title: The figure's title.
        coord: [N, 3] coordinates, with z up.
        truth: [N] class indices, or -1 for unlabelled points.
        predictions: [N] class indices for each column title.
        class_names: The legend label of each class.
    """
    rows, image_coord = _project_points(coord)
    truth = truth[rows]
    palette = np.vstack([get_class_colours(len(class_names)), NEUTRAL_COLOUR])  # label -1 indexes the last row

    figure = Figure(figsize=(5 * (len(predictions) + 1), 7.5), layout="constrained")
    axes = figure.subplots(2, len(predictions) + 1)
    panels = [(axes[0, 0], "Truth", palette[truth])]
    for column, (name, prediction) in enumerate(predictions.items(), start=1):
        is_error = (prediction[rows] != truth) & (truth >= 0)
        panels.append((axes[0, column], name, palette[prediction[rows]]))
        panels.append((axes[1, column], f"{name}: errors", np.where(is_error[:, None], ERROR_COLOUR, NEUTRAL_COLOUR)))
    for panel, panel_title, colours in panels:
        panel.scatter(*image_coord.T, c=colours, s=min(8, 60_000 / len(rows)), linewidths=0)
        panel.set(title=panel_title, aspect="equal")
    for panel in axes.flat:
        panel.set_axis_off()

    legend_labels = np.unique(np.concatenate([truth[truth >= 0], *predictions.values()]))[:MAX_LEGEND_ENTRIES]
    handles = [Patch(color=palette[label], label=class_names[label]) for label in legend_labels]
    legend = axes[1, 0].legend(handles=handles, loc="center", ncols=2)
    for text in [*legend.get_texts(), figure.suptitle(title)]:
        text.set_parse_math(False)  # class names and paths may contain "$"
    figure.savefig(path, dpi=110)


def _project_points(coord: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Project `coord` [N, 3] orthographically, from an elevated viewpoint.

    Returns:
        The row indices [M] of the points to draw, in back-to-front order, and their image coordinates [M, 2].
    """
    coord = coord - np.median(coord, axis=0)
    # Drop horizontal outliers: the few distant points of a LiDAR sweep would otherwise set the axis limits.
    distance = np.abs(coord[:, :2]).max(1)
    rows = np.flatnonzero(distance <= 2 * np.quantile(distance, 0.75))
    rows = rows[:: len(rows) // MAX_DRAWN_POINTS + 1]
    x, y, z = coord[rows].T
    rotated_x, rotated_y = 0.87 * x - 0.5 * y, 0.5 * x + 0.87 * y  # 30 degrees about z
    draw_order = np.argsort(0.6 * z - 0.8 * rotated_y)
    return rows[draw_order], np.column_stack([rotated_x, 0.6 * rotated_y + 0.8 * z])[draw_order]


def write_labelled_cloud(
    path: Path, coord: np.ndarray, truth: np.ndarray, prediction: np.ndarray, class_codes: Sequence[int]
) -> None:
    """Write a PLY file coloured by predicted class.

    Args:
        path: The PLY file.
        coord: [N, 3] coordinates.
        truth: [N] class indices, or -1 for unlabelled points. Stored in the `label` field as class codes, or -1.
        prediction: [N] class indices. Stored in the `prediction` field as class codes.
        class_codes: The code of each class index.
    """
    colours = (get_class_colours(len(class_codes))[prediction, :3] * 255).round().astype(np.uint8)
    codes = np.array([*class_codes, -1], np.int32)
    fields = dict(zip(("x", "y", "z", "red", "green", "blue"), [*coord.T, *colours.T], strict=True))
    fields |= dict(label=codes[truth], prediction=codes[prediction])
    vertices = np.rec.fromarrays(list(fields.values()), [(name, values.dtype) for name, values in fields.items()])
    write_buffered(path, PlyData([PlyElement.describe(vertices, "vertex")]).write)
