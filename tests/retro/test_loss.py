import pytest
import torch
from torch import nn
from torch.nn import functional as F

from retrofpn_plugin import HierarchicalSupervisionLoss, InputError
from retrofpn_plugin.retro.lovasz import LovaszSoftmaxLoss


def make_logits_and_labels():
    logits = [torch.randn(point_count, 4, requires_grad=True) for point_count in (9, 3)]
    return logits, [torch.randint(4, (len(level_logits),)) for level_logits in logits]


def test_criteria_are_summed_and_levels_are_weighted():
    logits, labels = make_logits_and_labels()
    criteria, level_weights = [F.cross_entropy, F.multi_margin_loss], (2, 0.5)
    expected = sum(
        weight * criterion(level_logits, level_labels)
        for weight, level_logits, level_labels in zip(level_weights, logits, labels, strict=True)
        for criterion in criteria
    )
    torch.testing.assert_close(HierarchicalSupervisionLoss(criteria, level_weights)(logits, labels), expected)


@pytest.mark.parametrize("ignore_index", [-1, 255])
def test_unlabelled_level_has_zero_loss_and_zero_gradient(ignore_index):
    logits, labels = make_logits_and_labels()
    labels[1][:] = ignore_index
    loss = HierarchicalSupervisionLoss(ignore_index=ignore_index)(logits, labels)
    loss.backward()
    torch.testing.assert_close(loss, F.cross_entropy(logits[0], labels[0]))
    assert torch.equal(logits[1].grad, torch.zeros(3, 4))


@pytest.mark.parametrize(
    "criterion",
    [
        nn.CrossEntropyLoss(torch.arange(4.0) + 1, ignore_index=-1, label_smoothing=0.1),
        nn.CrossEntropyLoss(ignore_index=-1, label_smoothing=0.1),
        LovaszSoftmaxLoss(),
        lambda logits, labels: (logits.square().sum(1) * (labels >= 0)).sum() / (labels >= 0).sum(),
    ],
)
def test_other_criteria_also_skip_an_unlabelled_level(criterion):
    logits, labels = make_logits_and_labels()
    labels[0][:] = -1
    loss = HierarchicalSupervisionLoss([criterion])(logits, labels)
    loss.backward()
    torch.testing.assert_close(loss, criterion(logits[1], labels[1]))
    assert torch.equal(logits[0].grad, torch.zeros(9, 4))


def test_half_precision_logits_are_converted_to_float32():
    logits, labels = make_logits_and_labels()
    half_logits, loss = [level_logits.half() for level_logits in logits], HierarchicalSupervisionLoss()
    actual = loss(half_logits, labels)
    assert actual.dtype == torch.float32
    assert torch.equal(actual, loss([level_logits.float() for level_logits in half_logits], labels))


def test_invalid_arguments_are_rejected():
    logits, labels = make_logits_and_labels()
    with pytest.raises(InputError, match="criteria is empty"):
        HierarchicalSupervisionLoss([])
    with pytest.raises(InputError, match="each of the 2 supervised levels"):
        HierarchicalSupervisionLoss(level_weights=(1, 1, 1))(logits, labels)
    with pytest.raises(InputError, match="non-negative"):
        HierarchicalSupervisionLoss(level_weights=(1, -1))
    with pytest.raises(InputError, match="list of logits"):
        HierarchicalSupervisionLoss()(logits[0], labels[0])
    with pytest.raises(InputError, match="return_rows"):
        HierarchicalSupervisionLoss()(logits, labels[::-1])
    labels[0][0] = 255
    with pytest.raises(InputError, match=r"Labels \[255\] are neither a class index \(0 to 3\) nor ignore_index=-1"):
        HierarchicalSupervisionLoss()(logits, labels)
