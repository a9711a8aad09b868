"""One training step and one inference of a small model from each backbone family, built by Pointcept."""

from typing import Any

import torch
from torch import Tensor

from ..utils.device import get_default_device
from .shims.cuda import redirect_cuda_to_cpu

IN_CHANNELS, CLASS_COUNT, GRID_SIZE = 4, 5, 0.05
WIDTH = 32  # of every layer, as spconv-triton tunes a kernel for each pair of widths
_IO = dict(in_channels=IN_CHANNELS, num_classes=CLASS_COUNT)


def _repeat_for_both_sides(**options: Any) -> dict[str, Any]:
    return {f"{side}_{name}": [value] for side in ("enc", "dec") for name, value in options.items()}


BACKBONES: dict[str, dict[str, Any]] = {
    "SpUNet": dict(_IO, type="SpUNet-v1m1", base_channels=WIDTH, channels=(WIDTH, WIDTH), layers=(1, 1)),
    "OA-CNNs": dict(
        _IO,
        type="OACNNs",
        embed_channels=WIDTH,
        enc_channels=[WIDTH],
        groups=[4],
        enc_depth=[1],
        dec_channels=[WIDTH],
        point_grid_size=[[4, 8]],
        dec_depth=[1],
        enc_num_ref=[16],
        down_ratio=[2],
    ),
    "PTv1": dict(_IO, type="PointTransformer-Seg26"),
    "PTv2": dict(
        _IO,
        type="PT-v2m2",
        grid_sizes=[3 * GRID_SIZE],
        **_repeat_for_both_sides(depths=1, channels=48, groups=6, neighbours=16),
    ),
    "PTv3": dict(
        type="PT-v3m1",
        in_channels=IN_CHANNELS,
        stride=[2],
        **_repeat_for_both_sides(depths=1, channels=WIDTH, num_head=2, patch_size=256)
        | dict(enc_depths=[1, 1], enc_channels=[WIDTH] * 2, enc_num_head=[2, 2], enc_patch_size=[256, 256]),
    ),
    "KPFCNN": dict(_IO, type="KPFCNN", grid_size=GRID_SIZE, channels=WIDTH, depths=(1, 1)),
}


def run_smoke_test(family: str) -> float:
    """Train `BACKBONES[family]` with the head for one step, evaluate it, and return the evaluation loss.

    As in the stock configs, the step uses float16 autocast on a GPU. Pointcept must be importable.
    """
    from pointcept.models import build_model

    device = get_default_device()
    config = dict(backbone=BACKBONES[family], num_classes=CLASS_COUNT, criteria=[dict(type="CrossEntropyLoss")])
    with redirect_cuda_to_cpu():
        model = build_model(dict(config, type="RetroFPNSegmentor")).to(device)
        batch = {key: value.to(device) for key, value in _generate_batch().items()}
        with torch.autocast(device.type, enabled=device.type == "cuda"):
            loss = model(dict(batch))["loss"]
        loss.backward()
        torch.optim.SGD(model.parameters(), lr=1e-3).step()
        with torch.no_grad():
            loss = model.eval()(dict(batch))["loss"]
    if not loss.isfinite():
        raise ArithmeticError(f"the loss is {loss.item()} after one step")
    return loss.item()


def _generate_batch() -> dict[str, Tensor]:
    """Two scenes, each a tilted plane of 32 x 32 voxels."""
    generator = torch.Generator().manual_seed(0)
    x, y = torch.cartesian_prod(torch.arange(32), torch.arange(32)).T
    grid_coord = torch.cat([torch.stack([x, y, z], dim=1) for z in (x // 2, y // 3)])
    return dict(
        coord=(grid_coord + torch.rand(grid_coord.shape, generator=generator)) * GRID_SIZE,
        grid_coord=grid_coord,
        feat=torch.randn(len(grid_coord), IN_CHANNELS, generator=generator),
        segment=grid_coord[:, 0] % CLASS_COUNT,
        offset=torch.tensor([len(x), 2 * len(x)]),
    )
