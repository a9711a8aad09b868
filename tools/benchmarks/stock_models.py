"""Training and inference workloads for Pointcept's stock models, equivalent to its trainer's."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from retrofpn_plugin.data.features import voxelise_points
from retrofpn_plugin.data.synthetic.scenes import make_z_rotation
from retrofpn_plugin.host.checkout import use_host
from retrofpn_plugin.host.shims.cuda import redirect_cuda_to_cpu

from .clouds import Scenes

# For each model, its config under Pointcept's configs/ and the voxel size that the config downsamples to.
STOCK_MODELS = {
    "SpUNet": ("semantic_kitti/semseg-spunet-v1m1-0-base.py", 0.05),
    "PTv2": ("semantic_kitti/semseg-pt-v2m2-0-base.py", 0.05),
    "PTv1": ("s3dis/semseg-pt-v1-0-base.py", 0.04),
    "PTv3": ("nuscenes/semseg-pt-v3m1-0-base.py", 0.05),
    "OA-CNNs": ("scannet/semseg-oacnns-v1m1-0-base.py", 0.02),
    "KPFCNN": ("s3dis/semseg-kpfcnn-0-rigid.py", 0.04),
    "Slim SpUNet": ("semantic_kitti/semseg-spunet-v1m1-0-slim.py", 0.2),
}
CPU_VOXEL_COUNT = 20_000


def make_batch(scenes: Scenes, name: str, sweep_count: int) -> list[np.ndarray]:
    """Return the voxel indices of rotated copies of the first scene, at the stock config's voxel size."""
    coord, voxel_size, batch = next(iter(scenes.values())), STOCK_MODELS[name][1], []
    for angle in range(sweep_count):
        rotated = coord @ make_z_rotation(angle)
        indices = np.floor(rotated[voxelise_points(rotated, voxel_size)[0]] / voxel_size)
        batch.append(indices - indices.min(0))
    return batch


@redirect_cuda_to_cpu()
def build_workloads(name: str, variant: str, scenes: Sequence[np.ndarray], device: str) -> tuple[Callable, Callable]:
    """Build a stock model and a batch with random features and labels.

    Args:
        name: A key of `STOCK_MODELS`.
        variant: "baseline", or "whole" (with the head).
        scenes: The voxel indices [N, 3] of each scene in the batch.
        device: "cpu" or "cuda".

    Returns:
        Two functions without arguments: a training step with AdamW and the config's mixed precision, and inference,
        which Pointcept runs in float32.
    """
    root = use_host()
    from pointcept.models import build_model
    from pointcept.utils.config import Config

    config_path, voxel_size = STOCK_MODELS[name]
    cfg = Config.fromfile(str(root / "configs" / config_path))
    torch.manual_seed(0)
    model = build_model(cfg.model if variant == "baseline" else {**cfg.model, "type": "RetroFPNSegmentor"}).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    use_amp = cfg.enable_amp and device == "cuda"
    scaler = torch.GradScaler(init_scale=256, enabled=use_amp)
    grid_coord = torch.from_numpy(np.concatenate(scenes)).long()
    batch = dict(
        coord=(grid_coord + torch.rand(grid_coord.shape)) * voxel_size,
        grid_coord=grid_coord,
        feat=torch.randn(len(grid_coord), cfg.model.backbone.in_channels),
        offset=torch.tensor([len(scene) for scene in scenes]).cumsum(0),
    )
    batch = {key: value.to(device) for key, value in batch.items()}
    segment = torch.randint(cfg.data.num_classes, (len(grid_coord),), device=device)

    @redirect_cuda_to_cpu()
    def run_training_step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, getattr(torch, cfg.amp_dtype), enabled=use_amp):
            loss = (model if model.training else model.train())(batch | dict(segment=segment))["loss"]
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    @redirect_cuda_to_cpu()
    @torch.no_grad()
    def run_inference() -> None:
        (model.eval() if model.training else model)(dict(batch))

    return run_training_step, run_inference
