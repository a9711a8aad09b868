"""The operators as torch's dispatcher sees them."""

import pytest
import torch
from support.data import make_cloud
from support.processes import run_python
from torch.utils._pytree import tree_map_only

from retrofpn_plugin import ufo  # noqa: F401
from retrofpn_plugin.ops import Position, knn, neighbour_attention, pair_pool, sparse_conv  # noqa: F401
from retrofpn_plugin.ops.moments import compute_offset_moments


def make_features(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def detach_all(tensors):
    return [tensor.detach() for tensor in tensors]


def make_arguments():
    """Return a list of argument tuples for each registered operator."""
    (query_coord, query_batch), (support_coord, support_batch) = make_cloud("uniform", 6), make_cloud("uniform", 5)
    index = torch.randint(-1, 5, (6, 3), dtype=torch.int32)
    attention = [
        *make_features((6, 32), (5, 32), (5, 32)),
        query_coord,
        support_coord,
        index,
        *make_features((3, 4), (8, 4)),
    ]
    half_attention = [tensor.detach().half().requires_grad_() for tensor in attention[:3]] + attention[3:]
    pairs = *torch.randint(5, (2, 3, 4), dtype=torch.int32), torch.tensor([4, 0, 2], dtype=torch.int32)
    points, centres, weight = make_features((5, 4), (6, 4), (7, 4))
    pool = points, centres, index.long().abs(), weight
    pool_outputs = torch.ops.retrofpn.pool_pairs(*detach_all(pool), 4)
    differentiable_coord = query_coord.clone().requires_grad_()
    return dict(
        knn=[
            ([query_coord, support_coord], [query_batch, support_batch], search_count, 3, dtype)
            for search_count, dtype in [(1, torch.int64), (2, torch.int32)]
        ],
        check_clouds=[("query\nsupport", [query_coord, support_coord], [query_batch, support_batch])],
        farthest_point_sample=[(query_coord, query_batch, torch.tensor([4]), 4, 6)],
        offset_moments=[([differentiable_coord], [support_coord], [index])],
        neighbour_attention=[attention, half_attention],
        neighbour_attention_backward=[(torch.randn(6, 32), *detach_all(attention))],
        sparse_conv=[(*make_features((5, 4), (3, 4, 7)), *pairs, *mode) for mode in [(6, False), (5, True)]],
        sum_at_kernel_points=[(torch.randn(5, 4), query_coord, support_coord, index, torch.randn(15, 3), 1.0)],
        sparse_conv_weight_gradient=[(torch.randn(5, 4), torch.randn(5, 7), *pairs, True)],
        pool_pairs=[(*pool, 4)],
        find_groups=[(query_coord, query_batch, 1, 4, 3, radius) for radius in (None, 0.5)],
        read_cloud_batch=[(query_coord, torch.randn(6, 4), torch.tensor([2, 6]), 4)],
        pool_pairs_backward=[(*pool_outputs[:3], *detach_all(pool), *pool_outputs[3:], 4)],
    )


OPERATOR_NAMES = sorted(
    name.removeprefix("retrofpn::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("retrofpn::")
)


@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_opcheck(device, name):
    for arguments in make_arguments()[name]:
        arguments = tree_map_only(
            torch.Tensor, lambda tensor: tensor.detach().to(device).requires_grad_(tensor.requires_grad), arguments
        )
        torch.library.opcheck(getattr(torch.ops.retrofpn, name).default, tuple(arguments))


def test_every_operator_is_registered():
    assert sorted(make_arguments()) == OPERATOR_NAMES


def test_attention_operator_gradients_equal_finite_differences():
    arguments = [
        tensor.detach().double().requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor
        for tensor in make_arguments()["neighbour_attention"][0]
    ]
    assert torch.autograd.gradcheck(torch.ops.retrofpn.neighbour_attention, arguments, fast_mode=True)


def test_torch_compile_gives_the_eager_output_and_gradients():
    coord, batch = make_cloud("uniform", 20)
    inputs = make_features((20, 32), (3, 4), (8, 4))

    def compute_loss(features, hidden, terms):
        index, _ = knn(coord, batch, coord, batch, 3, check=False)
        output = neighbour_attention(features, features, features, coord, coord, index, 4, Position(hidden, terms))
        return output.square().sum() / compute_offset_moments([coord], [coord], [index.int()])[0, 3, 3]

    losses = [
        function(*inputs)
        for function in (torch.compile(compute_loss, backend="aot_eager", fullgraph=True), compute_loss)
    ]
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, inputs)) for loss in losses))


def test_eager_calls_import_no_compiler_except_numba_on_first_use():
    code = """
import sys, torch
sys.modules["triton"] = None
from retrofpn_plugin import ops
assert "numba" not in sys.modules
coord, batch, features = torch.rand(9, 3), torch.zeros(9, dtype=torch.long), torch.rand(9, 32, requires_grad=True)
index, _ = ops.knn(coord, batch, coord, batch, 3)
ops.neighbour_attention(features, features, features, coord, coord, index, 4).sum().backward()
print("numba" in sys.modules, "torch._dynamo" in sys.modules)
"""
    assert run_python("-W", "error:retrofpn", "-c", code).stdout.split() == ["True", "False"]
