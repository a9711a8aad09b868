"""Neighbour queries on whole scans, in float64. Unlike `ops.knn`, they need no kernel compilation on first use."""

import numpy as np
from scipy.spatial import KDTree

MAX_SPACING_QUERIES = 20_000  # the points at which `estimate_point_spacing` measures the spacing
SPACING_CANDIDATE_COUNT = 32  # the neighbours among which it finds four that are not duplicates of the query


def build_kd_tree(points: np.ndarray) -> KDTree:
    """Return a tree of [N, D] `points`, with the settings that build several times faster than the default."""
    return KDTree(points, balanced_tree=False, compact_nodes=False)


def find_nearest_rows(query: np.ndarray, support: np.ndarray) -> np.ndarray:
    """Return the [Q] index of the nearest of the [S, 3] `support` points to each of the [Q, 3] `query` points."""
    return build_kd_tree(support).query(query)[1] if len(query) else np.empty(0, np.intp)


def estimate_point_spacing(coord: np.ndarray) -> float | None:
    """Return the median distance from a point of [N, 3] `coord` to its fourth neighbour, to two significant digits.

    Duplicates of a point are not its neighbours. The result is None if there are too few distinct points.
    """
    # A query visits all duplicates of its point, so each distinct point is queried once.
    queries, query_index = np.unique(coord[:: len(coord) // MAX_SPACING_QUERIES + 1], axis=0, return_inverse=True)
    distances, _ = build_kd_tree(coord).query(queries, SPACING_CANDIDATE_COUNT)
    spacings = np.partition(np.where(distances == 0, np.inf, distances), 3)[query_index.ravel(), 3]
    spacings = spacings[np.isfinite(spacings)]
    return float(f"{np.quantile(spacings, 0.5, method='lower'):.2g}") if len(spacings) else None
