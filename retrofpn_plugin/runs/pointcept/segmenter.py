"""Loads a Pointcept run for prediction, from its own config and checkpoint alone."""

from pathlib import Path

from ...data import semantic_kitti
from ...data.conventions import InputConventions
from ...data.layouts.default import FORMAT_VERSION
from ...host.inference import HostInference
from ...utils.errors import check_format
from ...utils.versioned_json import validate_fields
from ..segmenter import Segmenter
from .layout import CONFIG_FILE


def load_segmenter(run_directory: Path, checkpoint_path: Path) -> Segmenter:
    """Load `checkpoint_path` on the default device, with the test pipeline of the run's config, which is executed."""
    config_path = run_directory / CONFIG_FILE
    inference = HostInference(config_path, checkpoint_path)
    prepared, class_names = inference.cfg.get("prepared", {}), list(inference.cfg.data.names)
    check_format(f"The data set of {run_directory}", prepared.get("format_version", 0), FORMAT_VERSION)
    conventions = validate_fields(config_path, dict(prepared.get("conventions", {})), InputConventions)
    default_codes = semantic_kitti.CODES if inference.is_semantic_kitti else range(len(class_names))
    is_normalised = prepared or inference.is_semantic_kitti
    epoch_count = inference.cfg.get("eval_epoch", 0)
    return Segmenter(
        class_names=class_names,
        class_codes=list(prepared.get("class_codes", default_codes)),
        features=inference.features,
        grid_size=inference.grid_size,
        model=inference.model,
        create_fragments=inference.create_fragments,
        conventions=conventions,
        scale_strength=conventions.scale_strength if is_normalised else inference.scale_strength,
        enter_context=inference.enter_inference_context,
        uses_centred_coordinates=inference.uses_centred_coordinates,
        is_centred_on_bounds=inference.is_centred_on_bounds and not conventions.has_noise_class,
        stopped_epoch=(inference.epoch, epoch_count) if 0 < inference.epoch < epoch_count else None,
    )
