"""Registers the segmentation models in Pointcept's MODELS, and the loss in its LOSSES."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from pointcept.models.builder import MODELS, build_model
from pointcept.models.default import DefaultSegmentor
from pointcept.models.losses import CrossEntropyLoss, LovaszLoss
from pointcept.models.losses.builder import LOSSES
from torch import Tensor, nn

from .. import kpconv, retro
from ..pyramid.family import find_family
from ..retro.loss import Criterion
from ..retro.lovasz import LovaszSoftmaxLoss
from ..utils.errors import InputError, check_options
from . import families  # noqa: F401  (importing it registers the families)
from .hook_module import HookModule
from .preflight import check_run

Config = Mapping[str, Any]


def _check_constructor_options(cls: type, options: Config) -> None:
    """Raise `InputError` for an option that `cls` does not accept. The registry prefixes the class name."""
    check_options(options, set(inspect.signature(cls).parameters) - {"unknown_options"}, "The constructor")


@LOSSES.register_module(force=True)
class HierarchicalSupervisionLoss(retro.HierarchicalSupervisionLoss):
    """`retrofpn_plugin.HierarchicalSupervisionLoss`, built from Pointcept loss configs.

    Args:
        criteria: Configs of losses in `LOSSES`. Their `ignore_index`, or -1 if none sets it, is the ignored label.
        level_weights: One non-negative weight per level, finest first. All 1 by default.
        **unknown_options: Rejected, with a suggestion of the closest valid name.

    Raises:
        InputError: The criteria have different values of `ignore_index`, or an option is invalid.
    """

    def __init__(
        self, criteria: Sequence[Config], level_weights: Sequence[float] | None = None, **unknown_options: Any
    ) -> None:
        _check_constructor_options(type(self), unknown_options)
        ignore_indices = {config["ignore_index"] for config in criteria if config.get("ignore_index") is not None}
        if len(ignore_indices) > 1:
            raise InputError(f"The criteria have different ignore_index values, {sorted(ignore_indices)}. Use one.")
        ignore_index = ignore_indices.pop() if ignore_indices else -1
        super().__init__([_build_criterion(config) for config in criteria], level_weights, ignore_index)

    def accepts_unlabelled_level(self, criterion: Criterion) -> bool:
        """Return True also for Pointcept's wrapper of `nn.CrossEntropyLoss`."""
        return type(criterion) is CrossEntropyLoss or super().accepts_unlabelled_level(criterion)


def _build_criterion(config: Config) -> Criterion:
    """Build a loss. The stock Lovász loss is replaced by an equal one, as it synchronises twice per class and level."""
    criterion = LOSSES.build(config)
    if type(criterion) is not LovaszLoss or criterion.ignore_index is None:
        return criterion
    if criterion.mode != "multiclass" or criterion.per_image or criterion.class_seen is not None:
        return criterion
    return LovaszSoftmaxLoss(criterion.ignore_index, criterion.loss_weight)


def _build_loss(criteria: Sequence[Config] | Config | None, level_weights: Sequence[float] | None) -> Any:
    """Wrap `criteria` in a `HierarchicalSupervisionLoss`, unless it already is the config of one."""
    configs = [criteria] if isinstance(criteria, Mapping) else list(criteria or [])
    if all(config["type"] != "HierarchicalSupervisionLoss" for config in configs):
        return HierarchicalSupervisionLoss(configs, level_weights)
    if len(configs) > 1 or level_weights is not None:
        raise InputError(
            "HierarchicalSupervisionLoss must be the only entry of model.criteria, and model.level_weights must be "
            "unset. Move the other criteria and level_weights into its config."
        )
    return LOSSES.build(configs[0])


@MODELS.register_module(force=True)
class RetroFPNSegmentor(retro.RetroSegmentor, HookModule):
    """Replaces Pointcept's `DefaultSegmentor` or `DefaultSegmentorV2`, and accepts their arguments.

    Args:
        backbone: Config of a backbone whose `type` has a registered family.
        criteria: Configs of the losses to apply at every level, or the config of one `HierarchicalSupervisionLoss`.
        retro: Options of `RetroFPN`, which override the family's defaults.
        level_weights: One non-negative loss weight per supervised level, finest first. All 1 by default.
        freeze_backbone: Train only the head. The config's `weight` must then load every backbone parameter.
        num_classes: Number of classes. By default, the number of output channels of the backbone's classifier.
        backbone_out_channels: As in `DefaultSegmentorV2`. Used only to reproduce its backbone initialisation.
        **unknown_options: Rejected, with a suggestion of the closest valid name.

    Raises:
        InputError: The backbone is unsupported, or an option is invalid.
    """

    def __init__(
        self,
        backbone: Config,
        criteria: Sequence[Config] | Config | None = None,
        retro: Config | None = None,
        level_weights: Sequence[float] | None = None,
        freeze_backbone: bool = False,
        num_classes: int | None = None,
        backbone_out_channels: int | None = None,
        **unknown_options: Any,
    ) -> None:
        _check_constructor_options(type(self), unknown_options)
        family = find_family(backbone["type"])
        if backbone_out_channels and num_classes:
            # DefaultSegmentorV2 initialises this layer before the backbone. Consume the same
            # random numbers, so that the same seed gives the same backbone weights.
            nn.Linear(backbone_out_channels, num_classes)
        loss = _build_loss(criteria, level_weights)
        super().__init__(build_model(backbone), family, num_classes, retro, loss, freeze_backbone)
        self.mark_backbone_unloaded()

    def forward(self, input_dict: Config) -> dict[str, Tensor]:
        """Call `RetroSegmentor.forward`.

        Args:
            input_dict: A collated batch. As in `DefaultSegmentor`, a `condition` list is reduced to its first entry.

        Returns:
            The losses in training mode; otherwise `seg_logits` [N, num_classes], and `loss` if there are labels.
        """
        if isinstance(input_dict.get("condition"), list):
            input_dict = {**input_dict, "condition": input_dict["condition"][0]}
        return super().forward(input_dict)

    def before_train(self) -> None:
        """Validate the run before its first step. Pointcept's `ModelHook` calls this."""
        check_run(self.trainer, self.retro.num_classes)
        self.check_backbone_loaded()


@MODELS.register_module(force=True)
class KPFCNN(kpconv.KPFCNN):
    """`retrofpn_plugin.KPFCNN` as a Pointcept backbone.

    Args:
        **options: Arguments of `retrofpn_plugin.KPFCNN`.

    Raises:
        InputError: An option is unknown or out of range.
    """

    def __init__(self, **options: Any) -> None:
        _check_constructor_options(kpconv.KPFCNN, options)
        super().__init__(**options)


@MODELS.register_module(force=True)
class RegularisedSegmentor(DefaultSegmentor):
    """`DefaultSegmentor` plus the backbone's auxiliary losses: the baseline for a deformable `KPFCNN`.

    Args:
        backbone: Config of a backbone that has a `take_losses` method.
        criteria: Configs of the segmentation losses.
    """

    def forward(self, input_dict: Config) -> dict[str, Tensor]:
        """Call `DefaultSegmentor.forward` and add the backbone's auxiliary losses.

        Args:
            input_dict: A collated batch.

        Returns:
            The output of `DefaultSegmentor`. In training mode, each auxiliary loss is added to `loss` and is also
            returned, detached, under its name.
        """
        output = super().forward(input_dict)
        for name, loss in self.backbone.take_losses().items():
            output["loss"] = output["loss"] + loss
            output[name] = loss.detach()
        return output
