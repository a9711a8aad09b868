"""Renders a summary as one HTML page that needs no network."""

from collections.abc import Iterator
from typing import Any

import jinja2
import numpy as np
from matplotlib.colors import to_hex
from plotly.offline import get_plotlyjs

from ..runs.base import Task
from ..utils.errors import InputError
from .scene_views import NO_COLOUR, build_scene_views
from .summary import Summary
from .tables import build_tables
from .visualisation import get_class_colours

MAX_CURVE_POINTS = 60
LEVEL_LOSS_PREFIX = "loss_level"


def render_html(summary: Summary) -> str:
    """Return the tables, the loss curves and, in segmentation, a 3D scene or the reason why it is unavailable."""
    scene, scene_error, visible_classes = None, None, set()
    if summary.task is Task.SEGMENTATION:
        try:
            coord, colourings = build_scene_views(summary)
        except (InputError, OSError, ImportError) as error:  # the tables need neither Pointcept nor the data
            scene_error = str(error)
        else:
            scene = dict(coord=coord.round(3).T.tolist(), views=[colouring._asdict() for colouring in colourings])
            visible_classes = {value for view in colourings if not view.shows_errors for value in view.values}
    colours = [to_hex(colour) for colour in get_class_colours(len(summary.class_names))]
    environment = jinja2.Environment(loader=jinja2.PackageLoader("retrofpn_plugin.report"), autoescape=True)
    return environment.get_template("report.html.jinja").render(
        tables=build_tables(summary),
        run_groups=summary.run_groups,
        legend=[(summary.class_names[index], colours[index]) for index in sorted(visible_classes - {NO_COLOUR})],
        scene_error=scene_error,
        data=dict(scene=scene, colours=colours, curves=list(_generate_loss_curves(summary))),
        plotly=get_plotlyjs(),
    )


def _generate_loss_curves(summary: Summary) -> Iterator[dict[str, Any]]:
    """Yield each group's training losses, averaged over seeds and over windows of steps."""
    for group in summary.run_groups:
        run_losses = [entry.run.metrics.losses for entry in group.entries]
        # A head's total loss sums its levels, so only its finest level is comparable with a baseline's loss.
        level_names = [name for name in run_losses[0] if name.startswith(LEVEL_LOSS_PREFIX)]
        for name in level_names or list(run_losses[0])[:1]:
            series = [losses[name] for losses in run_losses if losses.get(name)]
            if not series:
                continue
            step_count = min(map(len, series))
            mean = np.mean([values[:step_count] for values in series], axis=0)
            windows = np.array_split(np.arange(step_count), min(step_count, MAX_CURVE_POINTS))
            level = name.removeprefix(LEVEL_LOSS_PREFIX)
            yield dict(
                name=f"{group.name}, level {level}" if level_names else group.name,
                coarse=bool(level_names) and level != "0",
                x=[float(window.mean()) + 1 for window in windows],
                y=[float(mean[window].mean()) for window in windows],
            )
