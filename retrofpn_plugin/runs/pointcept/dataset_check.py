"""Detects that the data set at a run's `data_root` is no longer the one that it was trained on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...data.layouts.default import FORMAT_VERSION, METADATA_FILE
from ...utils.errors import InputError
from ...utils.versioned_json import read_versioned_json
from ..launch.fingerprint import compute_data_fingerprint


def check_dataset_unchanged(checkout: Path, variables: Mapping[str, Any]) -> None:
    """Raise `InputError` if the data differs from the fingerprint or the prepared classes in a run's config.

    Args:
        checkout: Pointcept's root, against which relative paths are resolved.
        variables: The variables of the run's `config.py`.
    """
    data = variables["data"]
    root = checkout / data["val"]["data_root"]
    if fingerprint := variables.get("trained_with", {}).get("data"):
        is_unchanged = fingerprint == compute_data_fingerprint(checkout, data)
    elif "prepared" in variables and (root / METADATA_FILE).is_file():
        metadata = read_versioned_json(root / METADATA_FILE, FORMAT_VERSION)
        trained_classes = list(data["names"]), list(variables["prepared"]["class_codes"])
        is_unchanged = trained_classes == (metadata.get("class_names"), metadata.get("class_codes"))
    else:
        return
    if not is_unchanged:
        raise InputError(f"The data set in {root} has changed since training, so its labels may not be the run's.")
