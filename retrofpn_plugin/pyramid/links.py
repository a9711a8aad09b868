"""Maps between adjacent levels, for each downsampling method: strided voxels, pooling and sampling."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..utils.errors import InputError
from .family import Family, Link, Tap
from .hooks import Pyramid
from .level import Level, find_nearest_index
from .readers import read_point, read_sparse


def by_voxel(finer: Level, coarser: Level, tap: Tap, cluster: Tensor | None) -> Link:
    """Link the levels of a strided voxel backbone: a point's parent is the coarser voxel that contains it.

    Both levels' coordinates must be voxel centres in voxels of the finest level, `(index + 0.5) * stride`.

    Args:
        finer: Level of N points.
        coarser: The next coarser level.
        tap: Tap of `coarser`, whose `stride` is its voxel size.
        cluster: Unused.

    Returns:
        A pooled link with the [N] parent row indices, which are -1 where a strided layer dropped the voxel.
    """
    return _link_to_nearest_voxel(finer, coarser, tap, find_nearest_index(finer, coarser))


def _link_to_nearest_voxel(finer: Level, coarser: Level, tap: Tap, nearest_index: Tensor) -> Link:
    """Complete `by_voxel` from the [N] row of each point's nearest voxel centre, which is its parent if it has one."""
    distance = torch.linalg.vector_norm(coarser.coord[nearest_index] - finer.coord, torch.inf, dim=1)
    return Link(nearest_index.masked_fill(distance >= tap.stride / 2, -1), is_pooled=True)


def by_cluster(finer: Level, coarser: Level, tap: Tap, cluster: Tensor | None) -> Link:
    """Link the levels of a backbone whose pooling layers output each point's parent.

    Args:
        finer: Level of N points.
        coarser: Unused.
        tap: Tap of `coarser`, whose `pooling` names the pooling layer.
        cluster: [N] parent row indices, which `Family.cluster` extracted from that layer's output.

    Returns:
        A pooled link with the [N] parent row indices.

    Raises:
        InputError: `cluster` is not a tensor of shape [N].
    """
    if not isinstance(cluster, Tensor) or cluster.shape != finer.batch.shape:
        raise InputError(
            f"by_cluster expected a parent index of shape [{len(finer.batch)}] for Tap(module={tap.module!r}, "
            f"pooling={tap.pooling!r}). Check Tap.pooling and Family.cluster."
        )
    return Link(cluster.long(), is_pooled=True)


def by_sample(finer: Level, coarser: Level, tap: Tap, cluster: Tensor | None) -> Link:
    """Link the levels of a backbone whose coarser points are a subset of the finer ones.

    Args:
        finer: The next finer level.
        coarser: Level of M points.
        tap: Unused.
        cluster: Unused.

    Returns:
        A sampled link with the [M] row index in `finer` of each coarser point.
    """
    return Link(find_nearest_index(coarser, finer), is_pooled=False)


def link_levels(
    family: Family, taps: Sequence[Tap], pyramid: Pyramid, nearest_indices: Sequence[Tensor | None]
) -> list[Link]:
    """Link levels to the next finer ones.

    Args:
        family: Provides the `link` function.
        taps: The tap of each level.
        pyramid: The levels and pooling outputs, finest first.
        nearest_indices: One entry per link to compute: the row of each finer point's nearest coarser point if it is
            known, which saves `by_voxel` its search, or else None.

    Returns:
        The links, finest first.
    """
    links = []
    for depth, nearest_index in enumerate(nearest_indices, 1):
        finer, coarser = pyramid.levels[depth - 1 : depth + 1]
        if family.link is by_voxel and nearest_index is not None:
            links.append(_link_to_nearest_voxel(finer, coarser, taps[depth], nearest_index))
        else:
            links.append(family.link(finer, coarser, taps[depth], pyramid.clusters[depth]))
    return links


def check_links(family: Family, links: Sequence[Link]) -> None:
    """Raise `InputError` if a custom `family.read` returns coordinates that `by_voxel` cannot link.

    With coordinates in the wrong unit, coarse levels would silently lose their labels. This synchronises.
    """
    needs_validation = family.link is by_voxel and family.read not in (read_sparse, read_point)
    if needs_validation and any(2 * (link.index_map < 0).sum() > len(link.index_map) for link in links):
        raise InputError(
            "Most points of a level are in no voxel of the next coarser level. by_voxel requires Family.read to return "
            "voxel centres in voxels of the finest level, (index + 0.5) * tap.stride, and each Tap.stride to be set."
        )
