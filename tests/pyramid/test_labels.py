import torch
from hypothesis import given
from hypothesis import strategies as st
from support import data

from retrofpn_plugin.pyramid.family import Link
from retrofpn_plugin.pyramid.labels import compute_level_labels


@given(st.integers(1, 200), st.integers(1, 6), st.sampled_from([-1, 255]))
def test_pooled_label_is_mode_of_descendant_input_labels(point_count, num_classes, ignore_index):
    torch.manual_seed(point_count)
    segment = torch.randint(num_classes, (point_count,)).masked_fill(torch.rand(point_count) < 0.6, ignore_index)
    # An index of -1 means no parent.
    links = [Link(torch.randint(-1, 30, (point_count,)), True), Link(torch.randint(-1, 4, (30,)), True)]
    labels = compute_level_labels(segment, links, [30, 4], num_classes, ignore_index)
    parent_index = links[0].index_map
    grandparent_index = torch.where(parent_index < 0, -1, links[1].index_map[parent_index])
    for actual, ancestor_index, row_count in zip(labels[1:], (parent_index, grandparent_index), (30, 4), strict=True):
        assert actual.tolist() == [
            data.find_majority_label(segment[ancestor_index == row].tolist(), ignore_index) for row in range(row_count)
        ]


def test_pooling_after_sampling_counts_only_sampled_points():
    links = [Link(torch.tensor([4, 3, 0]), is_pooled=False), Link(torch.tensor([0, 0, 0]), is_pooled=True)]
    labels = compute_level_labels(torch.tensor([0, 0, 0, 1, 1]), links, [3, 1], num_classes=2, ignore_index=-1)
    assert [level_labels.tolist() for level_labels in labels[1:]] == [[1, 1, 0], [1]]
