"""Extends Pointcept's testers on import: atomic result files, finite weights, and no reuse of other predictions."""

import functools
import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pointcept.engines import test
from pointcept.utils import comm

from ..checkpoints import check_finite_weights
from ..utils.atomic import get_file_signature, stage_output, write_buffered
from .module_overrides import ModuleOverride
from .safeguards import back_up_predictions, save_object

PREDICTION_SOURCE_FILE = ".source"  # in `result`: a hash of the checkpoint and config that tools/test.py was given
_build_unchecked_model = test.TesterBase.build_model


def _save_array(path: str, array: np.ndarray) -> None:
    final_path = Path(f"{os.fspath(path).removesuffix('.npy')}.npy")  # as numpy.save names it
    with stage_output(final_path, overwrite=True) as staging_path:
        write_buffered(staging_path, functools.partial(np.save, arr=array))


def _build_tested_model(tester: Any) -> Any:
    """Build the model of tools/test.py, and keep the predictions in `save_path` only if they are its own."""
    model, cfg = _build_unchecked_model(tester), tester.cfg
    check_finite_weights(model.state_dict(), cfg.weight)
    if comm.is_main_process():
        weight_path, result_directory = Path(cfg.weight).resolve(), Path(cfg.save_path, "result")
        source = ascii((str(weight_path), get_file_signature(weight_path), cfg.model, cfg.data.test))
        digest, marker_path = hashlib.sha256(source.encode()).hexdigest(), result_directory / PREDICTION_SOURCE_FILE
        if not (marker_path.is_file() and marker_path.read_text() == digest):
            back_up_predictions(result_directory, tester.logger)
            with stage_output(marker_path, overwrite=True) as path:
                path.write_text(digest)
    return model


test.TesterBase.build_model = _build_tested_model
test.np, test.torch = ModuleOverride(np, save=_save_array), ModuleOverride(torch, save=save_object)
