"""Builds, saves and loads the models of standalone runs. Checkpoints use Pointcept's `state_dict` key."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..checkpoints import read_weights, write_checkpoint
from ..data.fragments import Fragments
from ..data.preprocessing import Preprocessing, collate_samples
from ..data.scenes import Scene
from ..kpconv import FAMILY, KPFCNN
from ..retro import HierarchicalSupervisionLoss, RetroSegmentor
from ..utils.device import get_default_device
from ..utils.errors import InputError
from ..utils.versioned_json import validate_fields
from .records import (
    RECORD_FILE,
    WEIGHTS_FILE,
    ClassificationRecord,
    SegmentationRecord,
    read_run_record,
    write_run_record,
)
from .segmenter import Segmenter

MAX_VIEW_POINTS = 60_000


class BaselineSegmentor(nn.Module):
    """A backbone with its own classifier, with the state dict keys and the outputs of `DefaultSegmentor`."""

    def __init__(self, backbone: nn.Module, loss: HierarchicalSupervisionLoss | None = None) -> None:
        super().__init__()
        self.backbone, self.loss = backbone, loss or HierarchicalSupervisionLoss()

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        logits = self.backbone(batch)
        return dict(loss=self.loss([logits], [batch["segment"]])) if self.training else dict(seg_logits=logits)


def build_model(
    backbone: Mapping[str, Any], retro: Mapping[str, Any] | None, loss: HierarchicalSupervisionLoss | None = None
) -> nn.Module:
    """Build a KPFCNN segmentor.

    Args:
        backbone: Arguments of `KPFCNN`.
        retro: Options of `RetroFPN`, or None for the baseline.
        loss: The training loss. Defaults to unweighted cross-entropy.
    """
    network = KPFCNN(**backbone)
    if retro is None:
        return BaselineSegmentor(network, loss)
    return RetroSegmentor(network, FAMILY, retro=retro, loss=loss)


def save_run(run_directory: Path, record: SegmentationRecord | ClassificationRecord, model: nn.Module) -> None:
    """Create `run_directory`, and write the model's checkpoint and `record` to it."""
    run_directory.mkdir(parents=True)
    state_dict = {key: tensor.cpu() for key, tensor in model.state_dict().items()}
    write_checkpoint(run_directory / WEIGHTS_FILE, state_dict=state_dict)
    write_run_record(run_directory, record)


def load_run(run_directory: Path) -> tuple[SegmentationRecord, nn.Module]:
    """Return a segmentation run's record, and its trained model on the CPU in evaluation mode."""
    record = read_run_record(run_directory)
    if not isinstance(record, SegmentationRecord):
        raise InputError(f"{run_directory} is not a segmentation run, so it cannot label points.")
    state_dict, _ = read_weights(run_directory / WEIGHTS_FILE)
    try:
        with torch.random.fork_rng(devices=[]):  # initialisation must not advance the caller's generator
            model = build_model(record.backbone, record.retro)
        model.load_state_dict(state_dict)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"In {run_directory}, {RECORD_FILE} does not describe the model in {WEIGHTS_FILE}: {error}"
        ) from error
    return record, model.eval()


def load_segmenter(run_directory: Path) -> Segmenter:
    """Load a segmentation run's model on the default device, with its preprocessing."""
    record, model = load_run(run_directory)
    preprocess = validate_fields(run_directory / RECORD_FILE, record.preprocessing, Preprocessing)

    def create_fragments(coord: np.ndarray, assets: dict[str, np.ndarray]) -> Fragments:
        scene = Scene("The cloud", coord.astype(np.float64), np.zeros(len(coord), np.int8), assets)
        sample, inverse = preprocess.downsample_scene(scene)
        batch = collate_samples([sample], torch.device("cpu"))
        del batch["segment"]
        return Fragments([batch | dict(index=torch.arange(len(sample.coord)))], inverse)

    return Segmenter(
        class_names=record.class_names,
        class_codes=record.class_codes,
        features=preprocess.features,
        grid_size=preprocess.grid_size,
        model=model.to(get_default_device()),
        create_fragments=create_fragments,
        conventions=preprocess.conventions,
        scale_strength=preprocess.conventions.scale_strength,
    )


@torch.no_grad()
def compute_scene_view(model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Any]:
    """Predict one scene at every level of `model`, and keep at most `MAX_VIEW_POINTS` points.

    Args:
        model: A segmentor in evaluation mode. A baseline has one level.
        batch: One scene with Pointcept's keys, including `segment`.

    Returns:
        The fields of `SceneView` as arrays: coord [N, 3], truth [N] and levels [level_count, N].
    """
    if isinstance(model, RetroSegmentor):
        level_labels = model.predict_levels(batch)
    else:
        level_labels = [model(dict(batch))["seg_logits"].argmax(1)]
    stride = len(batch["coord"]) // MAX_VIEW_POINTS + 1
    view = dict(
        coord=batch["coord"][::stride],
        truth=batch["segment"][::stride].short(),
        levels=torch.stack(level_labels)[:, ::stride].short(),
    )
    return {key: values.cpu().numpy() for key, values in view.items()}
