"""The data of the HTML page's 3D panels: one validation scene as each run group predicts it."""

from typing import NamedTuple

import numpy as np

from ..utils.errors import InputError
from .summary import Summary

NO_COLOUR = -1  # an unlabelled point, or a correct one in an error view


class PointColouring(NamedTuple):
    """One entry in a panel's menu."""

    name: str
    values: list[int]  # per point: a class index, 0 for an error in an error view, or NO_COLOUR
    shows_errors: bool = False
    level: int = 0  # of the pyramid; 0 is the finest


def build_scene_views(summary: Summary) -> tuple[np.ndarray, list[PointColouring]]:
    """Load the scene from each group's run with the lowest seed.

    Returns:
        [N, 3] centred coordinates, and the colourings: the ground truth, then each group's prediction, errors
        and coarser levels.

    Raises:
        InputError: If a run's scene cannot be loaded, or differs from the others'.
    """
    checkpoint_kind = summary.sections[0].key.checkpoint.kind
    coord, colourings = np.empty((0, 3)), []
    for index, group in enumerate(summary.run_groups):
        run = min((entry.run for entry in group.entries), key=lambda run: run.settings.seed or 0)
        view = run.load_scene_view(checkpoint_kind)
        is_labelled = (view.truth >= 0) & (view.truth < len(summary.class_names))
        truth = np.where(is_labelled, view.truth, NO_COLOUR).tolist()
        if index == 0:
            coord = view.coord
            colourings.append(PointColouring("Truth", truth))
        elif not np.array_equal(view.coord, coord) or truth != colourings[0].values:
            raise InputError("the run groups' validation scenes have different points or labels")
        prediction, *coarse_predictions = view.levels
        errors = np.where((prediction != view.truth) & is_labelled, 0, NO_COLOUR)
        colourings.append(PointColouring(group.name, prediction.tolist()))
        colourings.append(PointColouring(f"{group.name}: errors", errors.tolist(), shows_errors=True))
        for level in range(len(coarse_predictions), 0, -1):
            name = f"{group.name}: level {level}" + (", coarsest" if level == len(coarse_predictions) else "")
            colourings.append(PointColouring(name, view.levels[level].tolist(), level=level))
    return coord.astype(float) - np.median(coord, axis=0), colourings
