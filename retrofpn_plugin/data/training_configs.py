"""The Pointcept configs that train on a prepared data set."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import jinja2
import numpy as np

from ..utils.errors import InputError
from .classes import ClassMapping
from .conventions import InputConventions
from .hyperparameters import PREPARED_HYPERPARAMETERS, TRAINING_STEPS, compute_class_weights
from .layouts.default import FORMAT_VERSION, get_feature_names
from .preprocessing import Preprocessing

EVALUATION_COUNT = 3  # the host's eval_epoch, which must divide its epoch
RETROFPN_CONFIG = '_base_ = ["./baseline.py"]\nmodel = dict(type="RetroFPNSegmentor")\n'


def check_data_root(root: Path) -> None:
    """Raise InputError if the host cannot save a config whose `data_root` is the absolute path `root`."""
    if "{{" in str(root):
        raise InputError(f"Pointcept expands '{{{{' in a config, so it cannot read {root}. Pass a different --out.")


def write_training_configs(
    directory: Path,
    data_root: Path,
    classes: ClassMapping,
    asset_keys: Sequence[str],
    grid_size: float,
    conventions: InputConventions,
    train_class_counts: Sequence[int],
    train_scene_count: int,
) -> None:
    """Write baseline.py and retrofpn.py.

    Args:
        directory: Where to write them.
        data_root: The absolute path that `directory` will have.
        classes: Its classes.
        asset_keys: The assets that every scene has, which become input features.
        grid_size: The voxel size in metres.
        conventions: How `predict` must read a scan.
        train_class_counts: The number of training points of each class, which determines the loss weights.
        train_scene_count: The number of training scenes, which determines the epochs for about TRAINING_STEPS.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("retrofpn_plugin.data"), variable_start_string="<<", variable_end_string=">>"
    )
    environment.filters["literal"] = ascii
    feature_names = get_feature_names(asset_keys)
    target_epochs = TRAINING_STEPS * PREPARED_HYPERPARAMETERS.batch_size / train_scene_count
    baseline_config = environment.get_template("baseline.py.jinja").render(
        format_version=FORMAT_VERSION,
        data_root=_format_data_root(data_root),
        grid_size=grid_size,
        conventions=dataclasses.asdict(conventions),
        class_names=classes.names,
        class_codes=[codes[0] for codes in classes.codes],
        class_weights=compute_class_weights(np.array(train_class_counts)).round(3).tolist(),
        feature_keys=list(feature_names),
        in_channels=Preprocessing(grid_size, feature_names).channels,
        hyperparameters=PREPARED_HYPERPARAMETERS,
        epochs=EVALUATION_COUNT * max(1, round(target_epochs / EVALUATION_COUNT)),
        evaluation_count=EVALUATION_COUNT,
    )
    (directory / "baseline.py").write_text(baseline_config + "\n")
    (directory / "retrofpn.py").write_text(RETROFPN_CONFIG)


def _format_data_root(data_root: Path) -> str:
    """Return the config's expression for its own directory, which lets the data set move, if the host can expand it.

    The host pastes that path into the source unescaped, with each backslash replaced by a slash.
    """
    path = data_root.as_posix()
    return '"{{ fileDirname }}"' if path.isprintable() and not {"\\", '"'} & set(path) else ascii(path)
