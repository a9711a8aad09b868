"""Validates labels and propagates them to the coarser levels."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops.checks import ValueCheck
from ..utils.errors import InputError
from .family import Link


def make_label_check(labels: Tensor, num_classes: int, ignore_index: int) -> ValueCheck:
    """Return a check that each of the [N > 0] int64 `labels` is in [0, num_classes) or equals `ignore_index`."""
    classes = labels.masked_fill(labels == ignore_index, 0)

    def check_range(min_label: int, max_label: int) -> None:
        if min_label < 0 or max_label >= num_classes:
            invalid_labels = classes[(classes < 0) | (classes >= num_classes)].unique()[:8].tolist()
            raise InputError(
                f"Labels {invalid_labels} are neither a class index (0 to {num_classes - 1}) nor "
                f"ignore_index={ignore_index}. Remap them, or change num_classes or the criteria's ignore_index."
            )

    return ValueCheck(classes.aminmax(), check_range)


def compute_level_labels(
    segment: Tensor, links: Sequence[Link], point_counts: Sequence[int], num_classes: int, ignore_index: int
) -> list[Tensor]:
    """Compute the labels of every level from those of the input points.

    A sampled point keeps its label. A pooled point takes the mode of the labels of its descendants among the
    input points (or in the last sampled level). The mode of its children's labels would weight a sparse child
    like a dense one.

    Args:
        segment: [N] int64 labels of the input points.
        links: One link per level except the finest, finest first.
        point_counts: Number of points in each of those levels.
        num_classes: Number of classes.
        ignore_index: Label of unlabelled points.

    Returns:
        One [N_l] label tensor per level, starting with `segment`.
    """
    level_labels = [segment]
    pairs = list(zip(links, point_counts, strict=True))  # a list, as torch 2.5 fails to compile groupby over a zip
    for is_pooled, group in itertools.groupby(pairs, lambda pair: pair[0].is_pooled):
        index_maps, counts = zip(*((link.index_map, point_count) for link, point_count in group), strict=True)
        if is_pooled:
            level_labels += _pool_labels(level_labels[-1], index_maps, counts, num_classes, ignore_index)
        else:
            for index_map in index_maps:
                level_labels.append(level_labels[-1][index_map])
    return level_labels


def _pool_labels(
    labels: Tensor, parent_indices: Sequence[Tensor], point_counts: Sequence[int], num_classes: int, ignore_index: int
) -> list[Tensor]:
    """Return the mode of each point's descendants among `labels`, for consecutive pooled levels.

    Ties go to the lowest label, and a point without a labelled descendant gets `ignore_index`.
    """
    # A level's row 0 collects unlabelled points and those whose parent is -1, as boolean indexing would synchronise.
    # Column 0 of the other rows stays zero, so argmax selects it only if the histogram is empty.
    row_counts, column_count = [point_count + 1 for point_count in point_counts], num_classes + 1
    histograms = labels.new_zeros(sum(row_counts), column_count, dtype=torch.int32)
    level_histograms = histograms.split(row_counts)
    bin_index = labels.add(parent_indices[0], alpha=column_count).add_(column_count + 1)
    bin_index.masked_fill_(labels == ignore_index, 0)
    level_histograms[0].view(-1).scatter_add_(0, bin_index, histograms.new_ones(1).expand(len(labels)))
    row_offset = labels.new_ones(1)  # a tensor, so that the sum is int64
    for finer, coarser, parent_index in zip(level_histograms, level_histograms[1:], parent_indices[1:], strict=False):
        coarser.scatter_add_(0, (parent_index + row_offset)[:, None].expand(-1, column_count), finer[1:])
    modes = histograms.argmax(1).sub_(1)
    if ignore_index != -1:
        modes.masked_fill_(modes < 0, ignore_index)
    return [level_modes[1:] for level_modes in modes.split(row_counts)]
