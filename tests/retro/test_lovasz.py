import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from retrofpn_plugin.retro import lovasz
from retrofpn_plugin.retro.lovasz import LovaszSoftmaxLoss


def compute_extension(errors, is_target):
    """Evaluate the Lovász extension by its definition: the integral of the Jaccard loss of {errors >= t} over t."""
    total, previous_threshold = 0, 0
    for threshold in errors.sort().values:
        is_error = errors >= threshold
        total = total + (threshold - previous_threshold) * is_error.sum() / (is_error | is_target).sum()
        previous_threshold = threshold
    return total


@given(st.integers(1, 25), st.integers(2, 6), st.sampled_from([-1, 0, 255]), st.sampled_from([1, 2**24]))
def test_loss_and_gradient_equal_the_definition(point_count, class_count, ignore_index, chunk_elements):
    generator = torch.Generator().manual_seed(point_count)
    logits = torch.randn(point_count, class_count, generator=generator, dtype=torch.float64, requires_grad=True)
    labels = torch.randint(class_count, (point_count,), generator=generator)
    labels[0], labels[1::4] = 1, ignore_index
    probabilities, known_labels = logits.softmax(1)[labels != ignore_index], labels[labels != ignore_index]
    terms = [
        compute_extension(((known_labels == label).double() - probabilities[:, label]).abs(), known_labels == label)
        for label in known_labels.unique()
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lovasz, "CHUNK_ELEMENTS", chunk_elements)
        losses = LovaszSoftmaxLoss(ignore_index, loss_weight=3)(logits, labels), 3 * torch.stack(terms).mean()
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, logits)) for loss in losses))


def test_unlabelled_points_alone_give_zero_loss_and_gradient():
    logits = torch.randn(5, 3, requires_grad=True)
    loss = LovaszSoftmaxLoss()(logits, torch.full((5,), -1))
    assert loss.shape == ()
    assert loss == 0
    assert not torch.autograd.grad(loss, logits)[0].any()
