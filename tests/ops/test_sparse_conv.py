import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from retrofpn_plugin.ops.sparse_conv import compute_sparse_conv_gradients, convolve_sparse

ROW_COUNTS, CHANNEL_COUNTS = st.integers(0, 400), st.integers(1, 50)


def make_random_pairs(tap_count, input_row_count, output_row_count):
    """Return sources, targets and counts, with repeated rows, and -1 past each tap's count as in spconv."""
    max_count = min(input_row_count, output_row_count)
    counts = torch.randint(max_count + 1, (tap_count,), dtype=torch.int32)
    is_padding = torch.arange(max_count) >= counts[:, None]
    sources, targets = (
        (torch.rand(tap_count, max_count) * row_count).int().masked_fill(is_padding, -1)
        for row_count in (input_row_count, output_row_count)
    )
    return sources, targets, counts


def assert_equals_index_add(output, initial_output, features, weight, pairs, **tolerances):
    expected = initial_output
    for tap_weight, sources, targets, count in zip(weight, *pairs, strict=True):
        expected = expected.index_add(0, targets[:count], features[sources[:count]] @ tap_weight)
    grad_output = torch.randn_like(output)
    results = [(y, torch.autograd.grad(y, (features, weight), grad_output)) for y in (output, expected)]
    torch.testing.assert_close(*results, **tolerances)


@given(st.integers(0, 2**31), st.integers(1, 9), ROW_COUNTS, ROW_COUNTS, CHANNEL_COUNTS, CHANNEL_COUNTS)
@example(0, 3, 9, 9, 2, 2)
@example(0, 27, 3000, 2500, 32, 48)
def test_output_and_gradients_on_any_size(
    seed, tap_count, input_row_count, output_row_count, in_channels, out_channels
):
    torch.manual_seed(seed)
    pairs = make_random_pairs(tap_count, input_row_count, output_row_count)
    features = torch.randn(input_row_count, in_channels, requires_grad=True)
    weight = torch.randn(tap_count, out_channels, in_channels).mT.requires_grad_()
    output = convolve_sparse(features, weight, *pairs, output_row_count, is_submanifold=False)
    zeros = torch.zeros(output_row_count, out_channels)
    assert_equals_index_add(output, zeros, features, weight, pairs, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_submanifold_convolution_adds_the_centre_tap(device, dtype):
    pairs = [tensor.to(device) for tensor in make_random_pairs(3, 20, 20)]
    pairs[2][1] = 0
    features, weight = (
        torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in [(20, 4), (3, 4, 5)]
    )
    output = convolve_sparse(features, weight, *pairs, 20, is_submanifold=True)
    assert_equals_index_add(output, features @ weight[1], features, weight, pairs)


def test_results_are_independent_of_the_thread_count():
    pairs, features, weight = make_random_pairs(27, 5000, 5000), torch.randn(5000, 32), torch.randn(27, 32, 32)
    previous_count, results = torch.get_num_threads(), []
    try:
        for thread_count in (1, 3):
            torch.set_num_threads(thread_count)
            output = convolve_sparse(features, weight, *pairs, 5000, is_submanifold=False)
            results.append(
                (output, compute_sparse_conv_gradients(output, features, weight, *pairs, is_submanifold=False))
            )
    finally:
        torch.set_num_threads(previous_count)
    torch.testing.assert_close(*results, atol=0, rtol=0)
