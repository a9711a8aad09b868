import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from retrofpn_plugin.host.shims import torch_scatter as shim

REDUCTIONS = ["sum", "mean", "min", "max"]


def compute_output_and_gradient(function, src):
    src = src.clone().requires_grad_(src.is_floating_point())
    output = function(src)
    if not src.requires_grad:
        return [output]
    # Both signs: torch.segment_reduce divides only positive gradients among ties.
    weights = torch.arange(output.numel(), device=src.device).view(output.shape) % 5 - 2.5
    return [output, *torch.autograd.grad(output, src, weights.to(output.dtype))]


def reduce_group(rows, reduce):
    if len(rows) == 0:
        return rows.sum(0)
    if reduce in ("min", "max"):
        return rows.gather(0, getattr(rows, f"arg{reduce}")(0, keepdim=True))[0]  # the first of equal values
    return getattr(rows, reduce)(0)


@given(st.lists(st.integers(0, 6), min_size=1, max_size=8), st.integers(0, 2), st.sampled_from(REDUCTIONS))
def test_reductions_equal_a_loop_over_groups(lengths, skipped_row_count, reduce):
    indptr = torch.tensor([skipped_row_count, *lengths]).cumsum(0)
    src = torch.randint(-2, 3, (int(indptr[-1]) + skipped_row_count + 1, 3)).float()  # many ties
    index, used = torch.repeat_interleave(torch.tensor(lengths)), slice(indptr[0], indptr[-1])
    expected = compute_output_and_gradient(
        lambda x: torch.stack([reduce_group(rows, reduce) for rows in x[used].split(lengths)]), src
    )
    for function in (
        lambda x: shim.segment_csr(x, indptr, reduce=reduce),
        lambda x: shim.segment_coo(x[used], index, dim_size=len(lengths), reduce=reduce),
        lambda x: shim.scatter(x[used].T, index, dim_size=len(lengths), reduce=reduce).T,
    ):
        torch.testing.assert_close(compute_output_and_gradient(function, src), expected)


def test_scatter_min_returns_positions_and_zero_for_an_empty_group():
    minimum, position = shim.scatter_min(torch.tensor([[5], [-3], [-3], [7]]), torch.tensor([0, 2, 2, 0]), dim=0)
    assert (minimum.tolist(), position.tolist()) == ([[5], [0], [-3]], [[0], [4], [1]])


def test_scatter_softmax_does_not_overflow():
    src, index = torch.tensor([1000.0, 0, 1001, 0]), torch.tensor([1, 0, 1, 0])
    low, high = torch.tensor([0.0, 1]).softmax(0).tolist()
    torch.testing.assert_close(shim.scatter_softmax(src, index), torch.tensor([low, 0.5, high, 0.5]))


def test_a_maximum_propagates_nan():
    src = torch.tensor([1.0, torch.nan, 2], requires_grad=True)
    assert shim.segment_csr(src, torch.tensor([0, 2, 3]), reduce="max").isnan().tolist() == [True, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_reductions_equal_the_real_package(import_real_package, torch_device, reduce, dtype):
    real = import_real_package("torch_scatter")
    index = torch.randint(300, (500,), device=torch_device)
    sorted_index = index.sort().values
    indptr = torch.searchsorted(sorted_index, torch.arange(301, device=torch_device))
    tied = torch.randint(9, (500, 4), device=torch_device).to(dtype)
    # The real CUDA scatter resolves ties in no fixed order.
    distinct = torch.randperm(2000, device=torch_device).view(500, 4).to(dtype)
    for call, src in [
        (lambda package, x: package.segment_csr(x, indptr, reduce=reduce), tied),
        (lambda package, x: package.segment_coo(x, sorted_index, reduce=reduce), distinct),
        (lambda package, x: package.scatter(x, index, dim=0, reduce=reduce), distinct),
    ]:
        results = [compute_output_and_gradient(functools.partial(call, package), src) for package in (shim, real)]
        torch.testing.assert_close(*results, **dict(rtol=4e-3, atol=1e-3) if dtype == torch.float16 else {})


def test_named_functions_equal_the_real_package(import_real_package, torch_device):
    real = import_real_package("torch_scatter")
    src, index = torch.randn(500, 4, device=torch_device), torch.randint(300, (500,), device=torch_device)
    torch.testing.assert_close(shim.scatter_min(src, index, dim=0), real.scatter_min(src, index, dim=0))
    for name in ("scatter_mean", "scatter_softmax"):
        functions = (functools.partial(getattr(package, name), index=index, dim=0) for package in (shim, real))
        torch.testing.assert_close(*(compute_output_and_gradient(function, src) for function in functions))
