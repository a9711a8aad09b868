"""Nearest neighbours from SciPy's KD-tree on a CPU, and by chunked brute force on other devices."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..geometry import argsort_lexicographically, compute_squared_distance, group_rows_by_scene

CHUNK_PAIRS = 2**24  # distances in memory at once
MAX_BRUTE_FORCE_PAIRS = 2**16  # up to here a KD-tree saves less time than importing SciPy takes


def find_neighbours(
    coords: Sequence[Tensor], batches: Sequence[Tensor], search_count: int, k: int, index_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return index and dist2 [N, k]. See `NeighboursBackend` for the arguments."""
    clouds = list(zip(coords, batches, strict=True))
    results = [
        _search_cloud(*clouds[cloud], *clouds[min(cloud + 1, len(clouds) - 1)], k, index_dtype)
        for cloud in range(search_count)
    ]
    return torch.cat([index for index, _ in results]), torch.cat([dist2 for _, dist2 in results])


def _search_cloud(
    query: Tensor, query_batch: Tensor, support: Tensor, support_batch: Tensor, k: int, index_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return index [N, k] and dist2 [N, k], padded with -1 and infinity. See `knn` for the arguments."""
    dist2 = query.new_full((len(query), k), torch.inf)
    index = torch.full_like(dist2, -1, dtype=index_dtype)
    scene_count = int(max(query_batch.max(), support_batch.max())) + 1
    # In lexicographic order, the tie-breaking rule reduces to selecting the lowest index.
    support_sizes = torch.bincount(support_batch, minlength=scene_count).tolist()
    support_groups = argsort_lexicographically(support, support_batch).split(support_sizes)
    for query_rows, support_rows in zip(group_rows_by_scene(query_batch, scene_count), support_groups, strict=True):
        if len(query_rows) and len(support_rows):
            count = min(k, len(support_rows))
            uses_tree = query.is_cpu and len(query_rows) * len(support_rows) > MAX_BRUTE_FORCE_PAIRS
            search = search_kd_tree if uses_tree else search_brute_force
            scene_index, scene_dist2 = search(query[query_rows], support[support_rows], count)
            index[query_rows, :count] = support_rows[scene_index].to(index_dtype)
            dist2[query_rows, :count] = scene_dist2
    return index, dist2


def search_brute_force(query: Tensor, support: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return index and dist2 [N, k] for query [N, 3] in one scene's sorted support [M, 3], where k <= M."""
    index_chunks, dist2_chunks = [], []
    for chunk in query.split(max(1, CHUNK_PAIRS // len(support))):
        dist2 = compute_squared_distance(chunk[:, None], support)
        # topk breaks ties arbitrarily, so it only determines the kth distance.
        kth_dist2 = dist2.topk(k, largest=False).values[:, -1:]
        rank = torch.arange(len(support), dtype=torch.int32, device=query.device)
        priority = torch.where(dist2 == kth_dist2, rank, len(support)).masked_fill_(dist2 < kth_dist2, -1)
        chunk_index, chunk_dist2 = _select_nearest(priority.topk(k, largest=False).indices, chunk, support, k)
        index_chunks.append(chunk_index)
        dist2_chunks.append(chunk_dist2)
    return torch.cat(index_chunks), torch.cat(dist2_chunks)


def search_kd_tree(query: Tensor, support: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """As `search_brute_force`, for CPU tensors."""
    from scipy.spatial import KDTree

    # Only the first k duplicates of a point can be selected. Further ones would keep doubling candidate_count.
    is_selectable = torch.ones(len(support), dtype=torch.bool)
    is_selectable[k:] = (support[k:] != support[:-k]).any(1)
    support_rows, support = is_selectable.nonzero()[:, 0], support[is_selectable]
    tree = KDTree(support.numpy(), balanced_tree=False)
    index, dist2 = torch.empty(len(query), k, dtype=torch.long), query.new_empty(len(query), k)
    pending_rows, candidate_count = torch.arange(len(query)), k + 4
    while len(pending_rows):
        candidate_count = min(candidate_count, len(support))
        retry_rows = []
        for rows in pending_rows.split(max(1, CHUNK_PAIRS // candidate_count)):
            arrays = tree.query(query[rows].numpy(), candidate_count, workers=torch.get_num_threads())
            distances, candidates = (torch.from_numpy(array).view(-1, candidate_count) for array in arrays)
            index[rows], dist2[rows] = _select_nearest(candidates, query[rows], support, k)
            # A point beyond the candidates may tie with the kth, after the rounding of compute_squared_distance.
            may_tie = (distances[:, -1].square() * (1 - 1e-5)).to(dist2.dtype) <= dist2[rows, -1]
            retry_rows.append(rows[may_tie & (candidate_count < len(support))])
        pending_rows, candidate_count = torch.cat(retry_rows), candidate_count * 2
    return support_rows[index], dist2


def _select_nearest(candidates: Tensor, query: Tensor, support: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return index and dist2 [N, k] of the nearest among candidates [N, >= k], with the lowest index first on ties."""
    candidates = candidates.sort().values
    dist2, order = compute_squared_distance(query[:, None], support[candidates]).sort(stable=True)
    return candidates.gather(1, order[:, :k]), dist2[:, :k]
