"""Runs a model that Pointcept trained, with its config's test pipeline."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..checkpoints import read_weights
from ..data.fragments import Fragments, downsample_dense_voxels
from ..utils.device import get_default_device
from ..utils.errors import InputError
from .checkout import use_host
from .patch_attention import bound_attention_memory
from .shims.cuda import redirect_cuda_to_cpu

VIEW_CANDIDATE_COUNT = 4


class HostInference:
    """A segmentation model on the default device, in evaluation mode. It patches torch only during its own calls.

    Args:
        config_path: A run's `config.py`, which is executed.
        checkpoint_path: The weights to load.

    Attributes:
        cfg: Pointcept's `Config`.
        model: The segmentor.
        epoch: The number of the config's `eval_epoch` periods that the checkpoint was trained for, or 0 if unknown.
        grid_size: The test pipeline's voxel size in metres.
        features: The input feature keys.
        is_semantic_kitti: Whether the test data set is SemanticKITTI.
        is_centred_on_bounds: Whether the test pipeline positions a scene by its bounding box.
        uses_centred_coordinates: Whether the features include positions relative to the scene's centre.
    """

    def __init__(self, config_path: Path, checkpoint_path: Path) -> None:
        self._checkout = use_host()
        import pointcept.datasets  # noqa: F401  (here, so that `accelerate_host_import` covers it)
        from pointcept.models import build_model
        from pointcept.utils.config import Config

        self.cfg = Config.fromfile(str(config_path))
        test_data = self.cfg.data.test
        if "voxelize" not in test_data.get("test_cfg", {}):
            raise InputError(f"{config_path.parent} is not a segmentation run, so it cannot label points.")
        self._device = get_default_device()
        with redirect_cuda_to_cpu():  # a criterion moves its class weights to the GPU
            self.model = build_model(self.cfg.model)
        state_dict, self.epoch = read_weights(checkpoint_path)
        self.model.load_state_dict(state_dict)
        self.model.to(self._device).eval()
        bound_attention_memory(self.model)
        self.grid_size = float(test_data.test_cfg.voxelize.grid_size)
        self.features = [key for step in test_data.test_cfg.post_transform for key in step.get("feat_keys", ())]
        self.is_semantic_kitti = test_data.type == "SemanticKITTIDataset"
        self.is_centred_on_bounds = any(step["type"] == "CenterShift" for step in test_data.transform)
        self.uses_centred_coordinates = self.is_centred_on_bounds and "coord" in self.features

    def scale_strength(self, intensity: np.ndarray) -> np.ndarray:
        """Scale a file's intensity as the run's stock data set class does."""
        return intensity / 255 if self.cfg.data.test.type == "NuScenesDataset" else intensity

    def create_fragments(self, coord: np.ndarray, assets: dict[str, np.ndarray]) -> Fragments:
        """Apply the test pipeline to one scene as Pointcept's data sets do, but with a bounded number of fragments.

        Args:
            coord: [N, 3] float32 coordinates.
            assets: [N, width] arrays by Pointcept's keys, such as "color".

        Returns:
            The model's inputs, on the CPU. Call it within `enter_inference_context`.
        """
        from pointcept.datasets import collate_fn
        from pointcept.datasets.transform import TRANSFORMS, Compose, index_operator

        test_data, test_cfg = self.cfg.data.test, self.cfg.data.test.test_cfg
        scene = dict(assets, coord=coord.copy(), name="scene", segment=np.zeros(len(coord), np.int32))
        scene = Compose(test_data.transform)(scene)
        inverse = scene.pop("inverse") if "origin_segment" in scene else np.arange(len(coord))
        for key in ("segment", "origin_segment", "name"):
            scene.pop(key, None)
        # Test-mode GridSample makes one fragment, the size of the scene, for each point of the fullest voxel.
        point_index, downsampled_inverse = downsample_dense_voxels(scene["coord"], self.grid_size)
        fragments = TRANSFORMS.build(test_cfg.voxelize)(index_operator(scene, point_index))
        if test_cfg.get("crop"):
            crop = TRANSFORMS.build(test_cfg.crop)
            fragments = [part for fragment in fragments for part in crop(fragment)]
        post_transform = Compose(test_cfg.post_transform)
        return Fragments(
            [collate_fn([post_transform(fragment)]) for fragment in fragments], downsampled_inverse[inverse]
        )

    @staticmethod
    @contextlib.contextmanager
    def enter_inference_context() -> Iterator[None]:
        """Within the block, the test pipeline and the model are deterministic, and run without a GPU."""
        with _use_fixed_seed(), redirect_cuda_to_cpu():
            yield

    def load_validation_batch(self) -> dict[str, Any]:
        """Return a batch of one scene: of the first `VIEW_CANDIDATE_COUNT`, the one with the most classes."""
        from pointcept.datasets import build_dataset, collate_fn

        validation_data = self.cfg.data.val
        validation_data.data_root = str(self._checkout / validation_data.data_root)
        with _use_fixed_seed(), _suppress_info_logs():
            dataset = build_dataset(validation_data)
            dataset.data_list = sorted(dataset.data_list)
            if not dataset.data_list:
                raise InputError(f"There are no validation scenes in {validation_data.data_root}.")
            scenes = [dataset[index] for index in range(min(VIEW_CANDIDATE_COUNT, len(dataset)))]
        return self._move_to_device(collate_fn([max(scenes, key=lambda scene: len(scene["segment"].unique()))]))

    def _move_to_device(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {key: value.to(self._device) if isinstance(value, Tensor) else value for key, value in batch.items()}


@contextlib.contextmanager
def _use_fixed_seed() -> Iterator[None]:
    """Seed the global generators, which voxel sampling and PTv3's order shuffling use, and restore them afterwards."""
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        np.random.seed(0)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)


@contextlib.contextmanager
def _suppress_info_logs() -> Iterator[None]:
    from pointcept.utils.logger import get_root_logger

    logger = get_root_logger()
    level = logger.level
    logger.setLevel("WARNING")
    try:
        yield
    finally:
        logger.setLevel(level)
