"""Registers UFO-Net in Pointcept's MODELS."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from pointcept.models.builder import MODELS
from pointcept.models.losses import build_criteria
from torch import Tensor

from ..ufo import UFONet
from ..utils.errors import InputError, check_options
from .hook_module import HookModule
from .preflight import check_run


@MODELS.register_module(force=True)
class UFONetClassifier(HookModule):
    """`UFONet` with the interface of Pointcept's `DefaultClassifier`, which would add its own pooling and head.

    Args:
        criteria: Configs of losses in Pointcept's `LOSSES`, which are summed.
        **options: Arguments of `UFONet`.

    Raises:
        InputError: An option is unknown or out of range.
    """

    def __init__(self, criteria: Sequence[Mapping[str, Any]] = ({"type": "CrossEntropyLoss"},), **options: Any) -> None:
        super().__init__()
        check_options(options, ["criteria", *inspect.signature(UFONet).parameters], "The constructor")
        self.network = UFONet(**options)
        self.criteria = build_criteria(criteria)

    def forward(self, input_dict: Mapping[str, Any]) -> dict[str, Tensor]:
        """Compute the loss in training mode, or the logits in evaluation mode.

        Args:
            input_dict: Contains `coord` [N, 3], `feat` [N, in_channels] and `offset` [B]. The labels,
                `category` [B], are required in training mode.

        Returns:
            In training mode, `loss`. In evaluation mode, `cls_logits` [B, num_classes], and `loss` if `category`
            is present.

        Raises:
            InputError: The batch is invalid, `category` does not have B entries, or a label is out of range.
        """
        logits = self.network(input_dict)
        if self.training:
            return dict(loss=self._compute_loss(logits, input_dict["category"]))
        if "category" in input_dict:
            return dict(loss=self._compute_loss(logits, input_dict["category"]), cls_logits=logits)
        return dict(cls_logits=logits)

    def before_train(self) -> None:
        """Validate the run before its first step. Pointcept's `ModelHook` calls this."""
        check_run(self.trainer, self.network.num_classes)
        mix_prob = self.trainer.cfg.mix_prob
        if mix_prob:
            raise InputError(f"mix_prob={mix_prob} merges shapes of different classes. Set mix_prob=0.")

    def _compute_loss(self, logits: Tensor, category: Tensor) -> Tensor:
        cloud_count, num_classes = logits.shape
        if len(category) != cloud_count:
            raise InputError(f"len(category)={len(category)}; expected len(offset)={cloud_count}. Set mix_prob=0.")
        for label in category.tolist():
            if not 0 <= label < num_classes:
                raise InputError(f"category contains the label {label}, out of range for num_classes={num_classes}.")
        return self.criteria(logits.float(), category)
