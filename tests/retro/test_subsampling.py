"""The head's subsampling in training mode is a function of its state dict and its input."""

import io
import itertools

import pytest
import torch
from support import data
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from retrofpn_plugin import Level, RetroFPN

LEVEL_CHANNELS = (8, 12, 16)
VARIANTS = ["default", "without batch norm", "classifier batch norm only", "frozen batch norm", "sync batch norm"]


def build_head(variant="default", subsample=(1, 4, 2)):
    head = RetroFPN(
        LEVEL_CHANNELS,
        5,
        subsample=subsample,
        attention=variant not in ("without batch norm", "classifier batch norm only"),
        norm_classifier=variant == "classifier batch norm only",
    )
    for module in head.modules():
        if variant == "frozen batch norm" and isinstance(module, nn.BatchNorm1d):
            module.eval()
    return nn.SyncBatchNorm.convert_sync_batchnorm(head) if variant == "sync batch norm" else head


def train_head(head, levels, step_count):
    """Train with stateless SGD, and return the row indices selected from level 1 at each step."""
    optimizer = torch.optim.SGD(head.parameters(), 0.05)
    selections = []
    for _ in range(step_count):
        optimizer.zero_grad()
        logits, row_indices = head(levels, return_rows=True)
        sum(level_logits.square().mean() for level_logits in logits).backward()
        optimizer.step()
        selections.append(row_indices[1].tolist())
    return selections


@pytest.mark.parametrize("variant", VARIANTS)
def test_resumed_training_matches_uninterrupted_training(variant):
    levels, uninterrupted, file = data.make_pyramid(), build_head(variant), io.BytesIO()
    train_head(uninterrupted, levels, 2)
    torch.save(uninterrupted.state_dict(), file)
    expected_selections = train_head(uninterrupted, levels, 3)

    torch.manual_seed(1)
    resumed = build_head(variant)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=True)
    assert train_head(resumed, levels, 3) == expected_selections
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict())


@pytest.mark.parametrize("variant", VARIANTS)
def test_selection_changes_at_each_step_without_using_global_generator(variant):
    head, levels = build_head(variant), data.make_pyramid()
    generator_state = torch.get_rng_state()
    selections = train_head(head, levels, 5)
    assert all(first != second for first, second in itertools.combinations(selections, 2))
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_selection_is_independent_of_weights_when_batch_norm_counts_steps():
    levels = data.make_pyramid()
    assert train_head(build_head(), levels, 2) == train_head(build_head(), levels, 2)


def test_selections_are_independent_between_steps_and_between_levels():
    coord = torch.cartesian_prod(*[torch.arange(12) + 0.5] * 3)
    levels = [Level(coord, torch.randn(1728, channels), torch.zeros(1728).long()) for channels in LEVEL_CHANNELS]
    head = build_head(subsample=(1, 4, 4))
    selections = [index for _ in range(3) for index in head(levels, return_rows=True)[1][1:]]
    # Two independent selections of 432 points share 108 on average, with a standard deviation of 8.
    for first, second in itertools.combinations(selections, 2):
        assert 76 < torch.isin(first, second).sum() < 140


def test_every_scene_keeps_a_point():
    levels = data.make_pyramid()
    _, row_indices = build_head(subsample=(1, 4, 100))(levels, return_rows=True)
    assert row_indices[0] is None
    assert sorted(levels[2].batch[row_indices[2]].tolist()) == [0, 1]


def test_evaluation_selection_matches_release_0_1_and_ignores_training():
    levels = data.make_pyramid()
    levels[1] = levels[1]._replace(coord=torch.arange(120.0).view(40, 3))
    head = build_head()
    for _ in range(2):
        assert head.eval()(levels, return_rows=True)[1][1].tolist() == [2, 4, 7, 8, 13, 24, 29, 31, 33, 34]
        train_head(head.train(), levels, 1)


class ScalarReadCounter(TorchDispatchMode):
    """Counts conversions of a tensor to a Python scalar, each of which synchronises with a GPU."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += operator is torch.ops.aten._local_scalar_dense.default
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("variant", ["default", "without batch norm"])
def test_seed_is_not_read_from_device(variant):
    head, levels = build_head(variant), data.make_pyramid()
    with ScalarReadCounter() as counter:
        row_indices = head._compute_subsample_indices(levels)
        int(row_indices[1][0])  # The only expected read: it shows that the counter works.
    assert counter.count == 1
