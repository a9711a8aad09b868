"""Neighbour search and farthest point sampling, through the public functions and so including input validation."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree

from retrofpn_plugin.ops import farthest_point_sample, knn

from .clouds import Scenes, make_single_scene_batch, resize_cloud, sample_voxels
from .measure import measure_best_times
from .peers import import_peer, make_offset, search_brute_force
from .table import Row, make_improvement_row

Implementations = dict[str, Callable[[], Any]]
# Batch size, points per cloud, and samples per cloud.
SAMPLING_CASES = [(32, 1024, 512), (4, 20_000, 5000), (1, 100_000, 1024), (1, 100_000, 25_000)]


def measure_neighbour_search(scenes: Scenes, device: str) -> Iterator[Row]:
    """Yield the time of `knn` relative to the fastest installed peer, including tree construction."""
    torch_cluster = import_peer("torch_cluster")
    if device == "cuda":
        pointops, cupy_knn, cupy = import_peer("pointops"), import_peer("cupy_knn"), import_peer("cupy")
    else:
        pykdtree = import_peer("pykdtree.kdtree")

    def build_implementations(query_array: np.ndarray, support_array: np.ndarray, k: int) -> Implementations:
        query, query_batch = make_single_scene_batch(query_array, device)
        if support_array is query_array:
            support, support_batch = query, query_batch
        else:
            support, support_batch = make_single_scene_batch(support_array, device)
        functions: Implementations = {"ours": lambda: knn(query, query_batch, support, support_batch, k)}
        if torch_cluster:
            functions["torch-cluster"] = lambda: torch_cluster.knn(support, query, k)
        if device == "cuda":
            if pointops:
                support_offset, query_offset = make_offset(len(support)), make_offset(len(query))
                functions["pointops"] = lambda: pointops.knn_query(k, support, support_offset, query, query_offset)
            if cupy_knn:
                tree = cupy_knn.LBVHIndex(leaf_size=32, compact=True, shrink_to_fit=True, sort_queries=True)
                tree.build(cupy.asarray(support))
                tree.prepare_knn_default(k)  # compile the query kernel
                functions["cupy-knn"] = lambda: (tree.build(cupy.asarray(support)), tree.query_knn(cupy.asarray(query)))
            if not pointops:
                functions["brute force"] = lambda: search_brute_force(query, support, k)
            return functions
        functions["SciPy"] = lambda: KDTree(support_array, balanced_tree=False).query(
            query_array, k, workers=torch.get_num_threads()
        )
        if pykdtree:
            functions["pykdtree"] = lambda: pykdtree.KDTree(support.numpy()).query(query.numpy(), k, sqr_dists=True)
        return functions

    for workload, query, support, k in _build_search_cases(scenes):
        seconds = measure_best_times(build_implementations(query, support, k), 2)
        yield make_improvement_row(f"k = {k}, {workload}", seconds, 2)


def _build_search_cases(scenes: Scenes) -> list[tuple[str, np.ndarray, np.ndarray, int]]:
    """Return the label, query [N, 3], support [M, 3] and k of each case."""
    cases = []
    for name, coord in scenes.items():
        points, fine_centres = resize_cloud(coord, 100_000), sample_voxels(coord, 100_000) + 0.5
        coarse_centres = np.unique(fine_centres // 2, axis=0) * 2 + 1
        cases += [(f"{name}, 100,000 points", points, points, k) for k in (12, 16)]
        cases.append((f"{name}, 100,000 voxels to their coarser level", fine_centres, coarse_centres, 12))
    name, coord = next(iter(scenes.items()))
    points, row_index = resize_cloud(coord, 100_000), np.arange(100_000)[:, None]
    edge_cases = {
        "with far outliers": np.where(row_index % 1000 == 0, points * 1e6, points),
        "flattened": points * (1, 1, 0),
        "20,000 points, 7 in 8 the same": np.where(row_index % 8 > 0, points[0], points)[:20_000],
        "2,000 points": resize_cloud(coord, 2000),
    }
    return cases + [(f"{name}, {label}", cloud, cloud, 16) for label, cloud in edge_cases.items()]


def measure_sampling(scenes: Scenes, device: str) -> Iterator[Row]:
    """Yield the time of `farthest_point_sample` relative to the fastest installed peer."""
    fpsample = import_peer("fpsample") if device == "cpu" else None
    torch_fps = import_peer("torch_fps")
    pointops = import_peer("pointops") if device == "cuda" else None
    rng = np.random.default_rng(0)

    def build_implementations(clouds: np.ndarray, sample_count: int) -> Implementations:
        batch_size, point_count, _ = clouds.shape
        points = torch.from_numpy(clouds).to(device)
        batch = torch.arange(batch_size, device=device).repeat_interleave(point_count)
        functions: Implementations = {
            "ours": lambda: farthest_point_sample(points.flatten(0, 1), batch, [sample_count] * batch_size)
        }
        if fpsample:
            for label, run_sampler in [("", _sample_sequentially), (" on threads", _sample_in_threads)]:
                for tree_height in (2, 3, 5) if point_count < 10_000 else (6, 7, 8):
                    functions[f"fpsample{label}, kd-line {tree_height}"] = partial(
                        run_sampler, fpsample.bucket_fps_kdline_sampling, clouds, sample_count, h=tree_height
                    )
        if pointops:
            offsets = make_offset(point_count, batch_size), make_offset(sample_count, batch_size)
            functions["pointops"] = lambda: pointops.farthest_point_sampling(points.flatten(0, 1), *offsets)
        if torch_fps:
            mask = torch.ones(batch_size, point_count, dtype=torch.bool, device=device)
            functions["torch-fps"] = lambda: torch_fps.farthest_point_sampling(
                points, mask, sample_count, random_start=False
            )
        return functions

    for name, coord in scenes.items():
        source_points = resize_cloud(coord, 120_000).astype(np.float32)
        for batch_size, point_count, sample_count in SAMPLING_CASES:
            clouds = np.stack([rng.permutation(source_points)[:point_count] for _ in range(batch_size)])
            seconds = measure_best_times(build_implementations(clouds, sample_count), 1)
            workload = f"{sample_count:,} of {point_count:,} points, batch of {batch_size}, {name}"
            yield make_improvement_row(workload, seconds, 2)


def _sample_in_threads(sampler: Callable[..., Any], clouds: np.ndarray, sample_count: int, **options: Any) -> None:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(lambda cloud: sampler(cloud, sample_count, start_idx=0, **options), clouds))


def _sample_sequentially(sampler: Callable[..., Any], clouds: np.ndarray, sample_count: int, **options: Any) -> None:
    for cloud in clouds:
        sampler(cloud, sample_count, start_idx=0, **options)
