import pytest
import torch

from retrofpn_plugin.ops.moments import compute_offset_moments


def sum_expected_moments(query_coord, support_coord, index):
    offsets = [
        [*(support_coord[row] - query_coord[i]).tolist(), 1]
        for i, rows in enumerate(index.tolist())
        for row in rows
        if 0 <= row < len(support_coord)
    ]
    offsets = torch.tensor(offsets, dtype=torch.float64)
    return offsets.T @ offsets


@pytest.mark.parametrize("max_programs", [1, 1024])
def test_moments_equal_the_sum_over_valid_pairs(device, monkeypatch, max_programs):
    pytest.importorskip("triton")
    monkeypatch.setattr("retrofpn_plugin.ops.moments.triton_kernel.MAX_PROGRAMS", max_programs)
    # -1 and 19 are padding. The tensors are column-major, as Inductor may pass them.
    searches = [
        (torch.randn(3, count).T, torch.randn(3, 19).T, torch.randint(-1, 20, (k, count), dtype=torch.int32).T)
        for count, k in [(150, 5), (7, 2)]
    ]
    actual = compute_offset_moments(*([tensor.to(device) for tensor in group] for group in zip(*searches, strict=True)))
    expected = torch.stack([sum_expected_moments(*search) for search in searches])
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-5, atol=1e-3)
