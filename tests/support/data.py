"""Inputs and checks that several test modules share."""

from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import pytest
import torch

from retrofpn_plugin import KPFCNN, Level

ROOT = Path(__file__).parents[2]
CLOUD_KINDS = ["uniform", "lattice", "lidar", "outliers", "flat", "duplicates", "identical"]
# The batch norm after this layer subtracts the bias again, so its gradient is zero up to rounding.
CANCELLED_BIASES = ("*.position.hidden.bias",)


def get_shared_path(name):
    """Return the path of ../shared/<name>, or skip the test if it does not exist."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"requires ../shared/{name}")
    return path


def read_golden_file(name):
    """Return the arrays of ../shared/golden/<name>.npz as tensors, and the authors' state dict among them."""
    with np.load(get_shared_path(f"golden/{name}.npz")) as file:
        golden = {key: torch.from_numpy(file[key]) for key in file.files}
    state = {key.removeprefix("state/"): value for key, value in golden.items() if key.startswith("state/")}
    return golden, state


def make_cloud(kind, point_count, scene_count=1, seed=0):
    """Return [point_count, 3] coordinates of a kind in CLOUD_KINDS, and unsorted scene ids in [0, scene_count)."""
    generator = np.random.default_rng(seed)
    coord = generator.normal(size=(point_count, 3))
    if kind == "lattice":
        coord = np.round(coord * 2) * 0.1  # Includes -0.0.
    elif kind == "lidar":
        coord *= np.exp(generator.uniform(0, 5, (point_count, 1))) * (1, 1, 0.02)
    elif kind == "outliers":
        coord[::17] *= 1e9
    elif kind == "flat":
        coord[:, 2] = 1
    elif kind == "duplicates":
        coord[generator.random(point_count) < 0.85] = coord[0]
    elif kind == "identical":
        coord[:] = 3
    return torch.from_numpy(coord).float(), torch.from_numpy(generator.integers(scene_count, size=point_count))


def make_pyramid(point_counts=(90, 40, 12), level_channels=(8, 12, 16), scene_count=2):
    """Return random levels, finest first, with interleaved scenes."""
    return [
        Level(torch.rand(point_count, 3), torch.randn(point_count, channels), torch.arange(point_count) % scene_count)
        for point_count, channels in zip(point_counts, level_channels, strict=True)
    ]


def make_batch(point_counts=(300, 200), channels=4, num_classes=5, voxel_size=0.1, grid_extent=40, seed=0):
    """Return a batch in Pointcept's format, with one point per voxel on two planes, so that voxels are adjacent."""
    generator = torch.Generator().manual_seed(seed)
    scene_grid_coords = []
    for point_count in point_counts:
        flat_index = torch.randperm(grid_extent**2, generator=generator)[:point_count]
        x, y = flat_index // grid_extent, flat_index % grid_extent
        scene_grid_coords.append(torch.stack([x, y, torch.where(x % 8 < 4, x, y)], dim=1))
    grid_coord = torch.cat(scene_grid_coords)
    row_count = len(grid_coord)
    return dict(
        coord=(grid_coord + torch.rand(row_count, 3, generator=generator)) * voxel_size,
        grid_coord=grid_coord,
        feat=torch.randn(row_count, channels, generator=generator),
        segment=torch.randint(-1, num_classes, (row_count,), generator=generator),
        offset=torch.tensor(point_counts).cumsum(0),
    )


def make_tiny_kpfcnn(**options):
    return KPFCNN(**dict(in_channels=4, num_classes=5, grid_size=0.1, channels=8, depths=(1, 1, 1)) | options)


def find_invalid_gradients(model, allow_zero=()):
    """Return the names of the trainable parameters whose gradient is missing, non-finite or all zero.

    Args:
        model: Module after a backward pass.
        allow_zero: Glob patterns of the parameters whose gradient may be all zero, in addition to
            CANCELLED_BIASES. The caller states why it is.
    """
    invalid_names = set()
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        may_be_zero = any(fnmatchcase(name, pattern) for pattern in (*CANCELLED_BIASES, *allow_zero))
        if parameter.grad is None or not parameter.grad.isfinite().all() or not (may_be_zero or parameter.grad.any()):
            invalid_names.add(name)
    return invalid_names


def list_attention_score_parameters(*stage_names):
    """Return glob patterns of the parameters that affect only the attention scores of the head's last stages.

    Their gradient is zero if each scene has one support point, because the softmax of one score is constant.
    In the coarsest stage, `reduce` and `bottleneck` also produce the values, so they are listed only for the others.
    """
    *finer_stages, _ = stage_names
    patterns = [f"{stage}.attention.{name}.*" for stage in stage_names for name in ("query", "key", "position")]
    return patterns + [f"{stage}.{name}.*" for stage in finer_stages for name in ("reduce", "attention.bottleneck")]


def find_majority_label(labels, ignore_index=-1):
    """Return the most frequent label other than ignore_index: the lowest on ties, or ignore_index if there is none."""
    valid_labels = [label for label in labels if label != ignore_index]
    return min(valid_labels, key=lambda label: (-valid_labels.count(label), label), default=ignore_index)
