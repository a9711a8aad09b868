"""Hierarchical supervision: the same criteria on every level (Retro-FPN, section 3.5)."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..ops.checks import run_value_checks
from ..pyramid.labels import make_label_check
from ..utils.device import get_accumulation_dtype
from ..utils.errors import InputError
from ..utils.settings import accept_numpy_settings
from ..utils.tracing import check_not_tracing
from .lovasz import LovaszSoftmaxLoss

Criterion = Callable[[Tensor, Tensor], Tensor]


class HierarchicalSupervisionLoss(nn.Module):
    """The weighted sum over levels of the sum of the criteria.

    Half-precision logits are converted to float32 first. A level without a labelled point contributes zero.

    Args:
        criteria: Functions that map [N, num_classes] logits and [N] int64 labels to a scalar loss.
            Cross-entropy by default.
        level_weights: One non-negative weight per level, finest first. All 1 by default.
        ignore_index: Label of unlabelled points. Custom `criteria` must ignore the same label.

    Raises:
        InputError: `criteria` is empty, or a weight is negative or not finite.
    """

    @accept_numpy_settings
    def __init__(
        self,
        criteria: Sequence[Criterion] | None = None,
        level_weights: Sequence[float] | None = None,
        ignore_index: int = -1,
    ) -> None:
        super().__init__()
        if criteria is None:
            criteria = [nn.CrossEntropyLoss(ignore_index=ignore_index)]
        if not criteria:
            raise InputError("criteria is empty. Pass at least one loss, such as cross-entropy.")
        if level_weights is not None and not (
            isinstance(level_weights, Sequence) and all(0 <= weight < math.inf for weight in level_weights)
        ):
            raise InputError(f"level_weights={level_weights!r} must have one finite, non-negative number per level.")
        # A list instead of a ModuleList, as in Pointcept, so that a criterion's class weights are not checkpointed.
        self.criteria: list[Criterion] = list(criteria)
        self.level_weights = level_weights
        self.ignore_index = ignore_index

    def forward(self, logits: Sequence[Tensor] | Tensor, labels: Sequence[Tensor] | Tensor) -> Tensor:
        """Compute the total loss.

        Args:
            logits: A list of [N_l, num_classes] logits, finest first.
            labels: A list of [N_l] labels, each in [0, num_classes) or equal to `ignore_index`.

        Returns:
            The scalar loss.

        Raises:
            InputError: An argument is a tensor instead of a list, the lengths disagree, or a label is out of range.
        """
        if isinstance(logits, Tensor) or isinstance(labels, Tensor):
            raise InputError(
                "HierarchicalSupervisionLoss takes a list of logits and a list of labels, with one tensor per level. "
                "In Pointcept, use it with RetroFPNSegmentor."
            )
        logit_row_counts = [len(level_logits) for level_logits in logits]
        label_row_counts = [len(level_labels) for level_labels in labels]
        if logit_row_counts != label_row_counts:
            raise InputError(
                f"logits have {logit_row_counts} rows per level, but labels have {label_row_counts}. For a subsampled "
                "level, index the labels with the rows that the head returns with return_rows=True."
            )
        check_not_tracing("HierarchicalSupervisionLoss")
        if any(label_row_counts):
            run_value_checks([make_label_check(torch.cat([*labels]).long(), logits[0].shape[1], self.ignore_index)])
        return self.sum_level_losses(self.compute_level_losses(logits, labels))

    def compute_level_losses(self, logits: Sequence[Tensor], labels: Sequence[Tensor]) -> Tensor:
        """Compute each level's unweighted loss, without validating the arguments.

        Args:
            logits: A list of [N_l, num_classes] logits.
            labels: A list of [N_l] labels.

        Returns:
            The [levels] losses.
        """
        unlabelled_mask = torch.stack([(target == self.ignore_index).all() for target in labels])
        levels = list(zip(logits, labels, strict=True))  # torch 2.5 fails on a graph break while iterating over a zip
        if all(map(self.accepts_unlabelled_level, self.criteria)):
            losses = [self._apply_criteria(*level) for level in levels]
            return torch.stack(losses).masked_fill_(unlabelled_mask, 0)
        # Other criteria may return a non-scalar or NaN gradients. An empty sum is zero and stays in the autograd
        # graph, so this rank still takes part in every gradient all-reduce.
        losses = [
            _promote_logits(level_logits[:0]).sum() if is_unlabelled else self._apply_criteria(level_logits, target)
            for (level_logits, target), is_unlabelled in list(zip(levels, unlabelled_mask.tolist(), strict=True))
        ]
        return torch.stack(losses)

    def accepts_unlabelled_level(self, criterion: Criterion) -> bool:
        """Return whether `criterion` is known to give a scalar with zero gradients on a level without labels.

        If every criterion does, such levels are masked without a device synchronisation.
        """
        return type(criterion) in (nn.CrossEntropyLoss, LovaszSoftmaxLoss)

    def _apply_criteria(self, logits: Tensor, labels: Tensor) -> Tensor:
        logits, labels = _promote_logits(logits), labels.long()
        return functools.reduce(torch.add, [criterion(logits, labels) for criterion in self.criteria]).reshape(())

    def sum_level_losses(self, losses: Tensor) -> Tensor:
        """Apply `level_weights` and sum.

        Args:
            losses: The [levels] losses, finest first.

        Returns:
            The scalar weighted sum.
        """
        self.check_level_count(len(losses))
        if self.level_weights is not None:
            losses = torch.stack([loss * weight for loss, weight in zip(losses, self.level_weights, strict=True)])
        return losses.sum()

    def check_level_count(self, level_count: int) -> None:
        """Check that `level_weights` matches a head.

        Args:
            level_count: Number of supervised levels.

        Raises:
            InputError: `level_weights` has a different length.
        """
        if self.level_weights is not None and len(self.level_weights) != level_count:
            raise InputError(
                f"level_weights={self.level_weights!r} must have one entry for each of the {level_count} supervised "
                "levels, finest first."
            )


def _promote_logits(logits: Tensor) -> Tensor:
    return logits.to(get_accumulation_dtype(logits.dtype))
