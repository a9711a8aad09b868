import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from retrofpn_plugin.ops import plain_path
from retrofpn_plugin.ops.kernel_points import sum_at_kernel_points


@pytest.mark.parametrize("is_deformable", [False, True])
@given(channels=st.integers(1, 50), k=st.integers(1, 40), query_count=st.integers(1, 20))
def test_both_backends_equal_the_formula(is_deformable, channels, k, query_count):
    torch.manual_seed(channels)
    feat, query_coord, support_coord = torch.randn(9, channels), torch.rand(query_count, 3), torch.rand(9, 3)
    index = torch.randint(-1, 9, (query_count, k), dtype=torch.int32)
    kernel_points = torch.randn((query_count, 15, 3) if is_deformable else (15, 3))
    offset = (support_coord[index] - query_coord[:, None]) / 0.4
    distances = (offset[:, None] - kernel_points[..., None, :]).norm(dim=3)
    expected = ((1 - distances / 1.2).clamp(min=0) * (index >= 0)[:, None]) @ feat[index]

    arguments = feat, query_coord, support_coord, index, kernel_points, 0.4
    torch.testing.assert_close(sum_at_kernel_points(*arguments), expected, atol=1e-5, rtol=1e-4)
    with plain_path():
        torch.testing.assert_close(sum_at_kernel_points(*arguments), expected, atol=1e-5, rtol=1e-4)
