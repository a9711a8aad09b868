import pytest
import torch

from retrofpn_plugin.ops import pair_pool


@pytest.mark.parametrize(
    ("dtype", "in_channels", "out_channels"),
    [(torch.float64, 5, 6), (torch.float32, 32, 64), (torch.float32, 160, 32)],  # float32 runs the kernel
)
@pytest.mark.parametrize("used_outputs", [(0, 1, 2), (0,), (2,)])
@pytest.mark.parametrize("k", [1, 4, 256])
def test_outputs_and_gradients_equal_the_unchunked_formula(
    monkeypatch, dtype, in_channels, out_channels, used_outputs, k
):
    monkeypatch.setitem(pair_pool.CHUNK_ELEMENTS, "cpu", 3 * k * in_channels)
    inputs = [torch.randn(row_count, in_channels).double().requires_grad_() for row_count in (300, 7, out_channels)]
    (points, centres, weight), index = inputs, torch.randint(300, (7, k))
    y = (points[index] + centres[:, None]).relu() @ weight.T
    expected = y.amax(1), y.sum((0, 1)), y.square().sum((0, 1))
    actual = pair_pool.pool_pairs(points.to(dtype), centres.to(dtype), index, weight.to(dtype))
    grad_outputs = [torch.randn_like(expected[i]) for i in used_outputs]
    actual, expected = (
        [*outputs, *torch.autograd.grad([outputs[i].double() for i in used_outputs], inputs, grad_outputs)]
        for outputs in (actual, expected)
    )
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        tolerance = 100 * torch.finfo(dtype).eps * float(expected_tensor.detach().abs().max())
        torch.testing.assert_close(actual_tensor.double(), expected_tensor, atol=tolerance, rtol=0)


def test_nan_reaches_only_the_maxima_of_its_groups():
    points, index = torch.randn(4, 32), torch.tensor([[0, 1, 2], [0, 2, 3]])
    points[1, 5] = torch.nan
    maximum, _, _ = pair_pool.pool_pairs(points, torch.randn(2, 32), index, torch.randn(32, 32))
    assert maximum.isnan().sum(1).tolist() == [32, 0]


def test_autocast_lowers_only_the_matrix_product():
    points, centres, weight, index = torch.randn(9, 5), torch.randn(7, 5), torch.randn(6, 5), torch.randint(9, (7, 4))
    with torch.autocast("cpu", torch.bfloat16):
        maximum, _, _ = pair_pool.pool_pairs(points + 1000, centres - 1000, index, weight)
    y = ((points + 1000)[index] + (centres - 1000)[:, None]).relu().bfloat16() @ weight.bfloat16().T
    torch.testing.assert_close(maximum, y.amax(1).float())
