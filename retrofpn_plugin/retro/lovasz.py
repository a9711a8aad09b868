"""The Lovász-Softmax loss (Berman et al., CVPR 2018), with the classes sorted together instead of one at a time."""

import torch
from torch import Tensor, nn

CHUNK_ELEMENTS = 2**24  # of the [classes, N] tensors that are sorted at once


class LovaszSoftmaxLoss(nn.Module):
    """The mean, over the classes present in the labels, of the Lovász extension of the Jaccard loss.

    Args:
        ignore_index: Label of unlabelled points.
        loss_weight: Factor applied to the loss.
    """

    def __init__(self, ignore_index: int = -1, loss_weight: float = 1.0) -> None:
        super().__init__()
        self.ignore_index = ignore_index
        self.loss_weight = loss_weight

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the scalar loss of [N, num_classes] `logits` and [N] `labels`. It is 0 if no point is labelled."""
        is_labelled = labels != self.ignore_index
        is_present = is_labelled.new_zeros(logits.shape[1] + 1).index_fill_(0, (labels + 1) * is_labelled, True)
        classes = is_present[1:].nonzero()[:, 0]
        probabilities = logits.softmax(1).T
        total = logits[:0].sum()
        for chunk in classes.split(max(1, CHUNK_ELEMENTS // max(1, len(labels)))):
            is_target = labels == chunk[:, None]
            class_probabilities = probabilities.index_select(0, chunk)
            errors = torch.where(is_target, 1 - class_probabilities, class_probabilities)
            total = total + (errors * _compute_error_weights(errors.detach(), is_target, is_labelled)).sum()
        return total * (self.loss_weight / max(1, len(classes)))


def _compute_error_weights(errors: Tensor, is_target: Tensor, is_labelled: Tensor) -> Tensor:
    """Return the [classes, N] increase in the Jaccard loss from each point, in order of descending error."""
    # Unlabelled points are sorted last, where the Jaccard loss has reached 1, so their weight is 0.
    order = torch.where(is_labelled, errors, -1).argsort(dim=1, descending=True)
    missed_counts = is_target.gather(1, order).cumsum(1, dtype=torch.int32)
    error_counts = torch.arange(1, errors.shape[1] + 1, dtype=torch.int32, device=errors.device)
    jaccard_loss = error_counts.to(errors.dtype) / (missed_counts[:, -1:] + (error_counts - missed_counts))
    weights = jaccard_loss.diff(dim=1, prepend=jaccard_loss.new_zeros(len(errors), 1))
    return torch.empty_like(weights).scatter_(1, order, weights)
