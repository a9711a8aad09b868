import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.data import CLOUD_KINDS, make_cloud

from retrofpn_plugin import InputError
from retrofpn_plugin.ops import knn, plain_path
from retrofpn_plugin.ops.neighbours import find_pyramid_neighbours, reference
from retrofpn_plugin.utils.device import get_default_device


def find_expected_neighbours(query, query_batch, support, support_batch, k):
    index, dist2 = np.full((len(query), k), -1), np.full((len(query), k), np.inf, query.numpy().dtype)
    for i, point in enumerate(query.numpy()):
        rows = np.flatnonzero(support_batch == query_batch[i])
        x, y, z = (points := support.numpy()[rows]).T
        dx, dy, dz = np.square(point - points).T
        order = np.lexsort((rows, z, y, x, dx + dy + dz))[:k]
        index[i, : len(order)], dist2[i, : len(order)] = rows[order], (dx + dy + dz)[order]
    return torch.from_numpy(index), torch.from_numpy(dist2)


def assert_equal_neighbours(actual, expected):
    assert torch.equal(actual[0].cpu(), expected[0])
    assert torch.equal(actual[1].cpu(), expected[1])


@pytest.mark.parametrize("cloud_kind", CLOUD_KINDS)
def test_every_backend_follows_the_tie_breaking_rule(device, cloud_kind):
    clouds = (*make_cloud(cloud_kind, 45, scene_count=3), *make_cloud(cloud_kind, 330, scene_count=2, seed=1))
    assert_equal_neighbours(knn(*(x.to(device) for x in clouds), 7), find_expected_neighbours(*clouds, 7))


@pytest.mark.parametrize(
    ("query_count", "support_count", "k"), [(1, 1, 1), (33, 5, 12), (2, 65, 33), (0, 4, 3), (4, 0, 3)]
)
def test_empty_and_partial_blocks(device, query_count, support_count, k):
    clouds = (
        *make_cloud("lattice", query_count, scene_count=2),
        *make_cloud("lattice", support_count, scene_count=2, seed=1),
    )
    assert_equal_neighbours(knn(*(x.to(device) for x in clouds), k), find_expected_neighbours(*clouds, k))


@given(st.sampled_from(CLOUD_KINDS), st.integers(1, 4000), st.integers(1, 4000), st.integers(1, 5), st.integers(1, 40))
def test_numba_kernel_equals_the_reference(cloud_kind, query_count, support_count, scene_count, k):
    clouds = (
        *make_cloud(cloud_kind, query_count, scene_count, seed=k),
        *make_cloud(cloud_kind, support_count, scene_count, seed=query_count),
    )
    with plain_path():
        expected = knn(*clouds, k)
    assert_equal_neighbours(knn(*clouds, k), expected)


@pytest.mark.parametrize("cloud_kind", CLOUD_KINDS)
def test_kd_tree_equals_chunked_brute_force(cloud_kind, monkeypatch):
    monkeypatch.setattr(reference, "CHUNK_PAIRS", 5000)
    query, support = (
        make_cloud(cloud_kind, 300)[0],
        make_cloud(cloud_kind, 700, seed=1)[0].unique(dim=0).repeat_interleave(13, dim=0),
    )
    assert_equal_neighbours(
        reference.search_kd_tree(query, support, 12), reference.search_brute_force(query, support, 12)
    )


@pytest.mark.parametrize("neighbour_counts", [(5, 5, 5), (2, 2, 9), (3, 1, 1)])
def test_pyramid_search_equals_one_search_per_level(device, neighbour_counts):
    # The last level lacks a scene, and has fewer points per scene than k.
    clouds = [make_cloud("lattice", count, scene_count, count) for count, scene_count in [(70, 3), (40, 3), (7, 2)]]
    coords, batches = ([tensor.to(device) for tensor in group] for group in zip(*clouds, strict=True))
    for depth, index in enumerate(find_pyramid_neighbours(coords, batches, neighbour_counts)):
        expected, _ = find_expected_neighbours(*clouds[depth], *clouds[min(depth + 1, 2)], neighbour_counts[depth])
        assert torch.equal(index.cpu().long(), expected)


def test_negative_zero_ties_with_zero(device):
    support = torch.tensor([[0.0, 1, 0], [-0.0, 1, -0.0], [-0.0, -1, 0], [0.0, -1, -0.0]], device=device)
    batch = torch.zeros(4, dtype=torch.long, device=device)
    assert knn(support[:1] * 0, batch[:1], support, batch, 4)[0].tolist() == [[2, 3, 0, 1]]


def test_a_triton_tree_that_takes_several_launches_bounds_its_points(monkeypatch):
    triton_tree = pytest.importorskip("retrofpn_plugin.ops.neighbours.triton_tree")
    from retrofpn_plugin.ops.triton_utils.morton import sort_spatially

    monkeypatch.setattr(triton_tree, "BLOCK_HEIGHT", 2)
    coord, batch = (tensor.to(get_default_device()) for tensor in make_cloud("uniform", 300))
    order = sort_spatially([coord], [batch])
    tree = triton_tree.build_tree(order)
    assert tree.height == 5
    for depth in range(6):
        node_size = triton_tree.LEAF_SIZE << (5 - depth)
        chunks = zip(tree.coord.split(node_size), order.ranks.split(node_size), strict=True)
        for node, (points, ranks) in enumerate(chunks, 2**depth):
            assert torch.equal(tree.boxes[node], torch.cat([points.amin(0), -points.amax(0)]))
            assert tree.min_ranks[node] == ranks.min()


@pytest.mark.parametrize("outlier", [0.0, 1e9])
def test_morton_order_is_compact_despite_outliers(outlier):
    morton = pytest.importorskip("retrofpn_plugin.ops.triton_utils.morton")
    coord, batch = (
        (torch.rand(512, 3) + 5000).to(get_default_device()),
        torch.zeros(512).to(get_default_device()).long(),
    )
    coord[:5] += outlier
    order = morton.sort_spatially([coord], [batch])
    # In random or lexicographic order, the median step is over 0.45.
    assert coord[order.rows_by_rank[order.ranks]].diff(dim=0).norm(dim=1).median() < 0.2


def test_query_and_support_may_be_the_same_tensor(device):
    coord, batch = (x.to(device) for x in make_cloud("uniform", 70, scene_count=2))
    index, dist2 = knn(coord, batch, coord, batch, 2, index_dtype=torch.int32)
    assert index.dtype == torch.int32
    assert index[:, 0].tolist() == list(range(70))
    assert_equal_neighbours((index.long(), dist2), find_expected_neighbours(*[coord.cpu(), batch.cpu()] * 2, 2))


def test_neighbours_are_independent_of_row_order():
    support = make_cloud("lattice", 3000)[0].unique(dim=0)
    query, batch = support[:200] + 0.05, torch.zeros(len(support), dtype=torch.long)
    shuffled = support[torch.randperm(len(support))]
    first, second = (points[knn(query, batch[:200], points, batch, 12)[0]] for points in (support, shuffled))
    assert torch.equal(first, second)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_precision_is_never_lowered(dtype):
    coord, batch = make_cloud("uniform", 400)
    coord = coord.to(dtype) + (6.5e6 if dtype == torch.float64 else 0)
    promoted = coord.to(torch.promote_types(dtype, torch.float32))
    with torch.autocast("cpu"):
        assert_equal_neighbours(
            knn(coord, batch, coord, batch, 4), find_expected_neighbours(promoted, batch, promoted, batch, 4)
        )


def test_mixed_precisions_are_searched_in_the_wider_one():
    query, batch = make_cloud("uniform", 40)
    support = query.double() + 1e-9
    expected = find_expected_neighbours(query.double(), batch, support, batch, 4)
    assert_equal_neighbours(knn(query, batch, support, batch, 4), expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (dict(query=torch.tensor([[0, 0, torch.nan]] * 2)), "NaN"),
        (dict(support=torch.full((2, 3), torch.inf)), "support: coordinates are NaN, infinite"),
        (dict(support=torch.full((2, 3), 1e30)), "beyond"),
        (dict(query=torch.zeros(2, 2)), r"\[N, 3\]"),
        (dict(query_batch=torch.zeros(3, dtype=torch.long)), "each of the 2 points"),
        (dict(query_batch=torch.tensor([0, -1])), "scene ids range from -1 to 0"),
        (dict(query_batch=torch.tensor([0, 2**40])), f"scene ids range from 0 to {2**40}"),
        (dict(index_dtype=torch.int16), "index_dtype must be"),
        (dict(k=0), "from 1 to 256"),
        (dict(k=257), "from 1 to 256"),
    ],
)
def test_invalid_input_is_rejected(overrides, message):
    coord, batch = make_cloud("uniform", 2)
    with pytest.raises(InputError, match=message):
        knn(**dict(query=coord, query_batch=batch, support=coord, support_batch=batch, k=1) | overrides)


def test_registered_operator_accepts_column_major_coordinates(device):
    coord, batch = make_cloud("uniform", 40, scene_count=2)
    actual = torch.ops.retrofpn.knn([coord.T.contiguous().T.to(device)], [batch.to(device)], 1, 3, torch.int64)
    assert_equal_neighbours(actual, find_expected_neighbours(coord, batch, coord, batch, 3))
