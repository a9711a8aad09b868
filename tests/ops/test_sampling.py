import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.data import CLOUD_KINDS, make_cloud

from retrofpn_plugin import InputError
from retrofpn_plugin.ops import farthest_point_sample, plain_path


def compute_expected_samples(coord, batch, counts):
    sampled_rows = []
    for scene, count in enumerate(counts):
        rows = np.flatnonzero(batch == scene)
        dx, dy, dz = np.square(coord.numpy()[rows, None] - coord.numpy()[rows]).transpose(2, 0, 1)
        dist2, scene_samples = dx + dy + dz, []
        for _ in range(count):
            min_dist2 = dist2[:, scene_samples].min(1, initial=np.inf)
            scene_samples.append(min((-min_dist2[row], row) for row in range(len(rows)) if row not in scene_samples)[1])
        sampled_rows += rows[scene_samples].tolist()
    return sampled_rows


@pytest.mark.parametrize("cloud_kind", CLOUD_KINDS)
def test_every_backend_samples_the_farthest_point(device, cloud_kind):
    coord, batch = make_cloud(cloud_kind, 1500, scene_count=2)
    batch[batch == 1] = 2  # scene 1 is empty
    batch[-3:] = 3
    counts = [14, 0, 5, 3]
    assert farthest_point_sample(coord.to(device), batch.to(device), counts).tolist() == compute_expected_samples(
        coord, batch, counts
    )


def test_many_leaves_of_several_blocks(device, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("retrofpn_plugin.ops.sampling.triton_kernel.BLOCK_POINTS", 8)
    monkeypatch.setattr("retrofpn_plugin.ops.sampling.triton_kernel.MAX_LEAF_COUNT", 8)
    coord, batch = make_cloud("lattice", 101)
    assert farthest_point_sample(coord.to(device), batch.to(device), [30]).tolist() == compute_expected_samples(
        coord, batch, [30]
    )


@given(st.sampled_from(CLOUD_KINDS), st.integers(1, 5000), st.integers(1, 4), st.sampled_from([1, 4, 50]))
def test_numba_kernel_equals_the_reference(cloud_kind, point_count, scene_count, sampling_stride):
    coord, batch = make_cloud(cloud_kind, point_count, scene_count, seed=point_count)
    counts = (torch.bincount(batch) // sampling_stride).clamp(max=600)
    with plain_path():
        expected = farthest_point_sample(coord, batch, counts)
    assert torch.equal(farthest_point_sample(coord, batch, counts), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_precision_is_never_lowered(dtype):
    coord, batch = make_cloud("uniform", 100)
    promoted = coord.to(dtype).to(torch.promote_types(dtype, torch.float32))
    assert farthest_point_sample(coord.to(dtype), batch, [9]).tolist() == compute_expected_samples(promoted, batch, [9])


@pytest.mark.parametrize(
    ("counts", "message"),
    [([1], "each of the 2 scenes"), ([1, 99], "99 points from scene 1"), ([-1, 1], "-1 points"), ([0.5, 1], "integer")],
)
def test_invalid_counts_are_rejected(counts, message):
    with pytest.raises(InputError, match=message):
        farthest_point_sample(*make_cloud("uniform", 20, scene_count=2), counts)
