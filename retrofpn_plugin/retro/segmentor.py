"""A backbone whose classifier is replaced with Retro-FPN."""

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.dispatch import is_asynchronous
from ..pyramid.family import Family, check_modules
from ..pyramid.hooks import Pyramid, read_pyramid
from ..pyramid.labels import compute_level_labels, make_label_check
from ..pyramid.level import find_nearest_index, read_input
from ..pyramid.links import check_links, link_levels
from ..utils.errors import InputError, check_options
from ..utils.settings import accept_numpy_settings
from ..utils.tracing import check_not_tracing
from .head import LevelGraph, RetroFPN
from .loss import HierarchicalSupervisionLoss

HEAD_OPTIONS = set(inspect.signature(RetroFPN).parameters) - {"in_channels", "num_classes"}
# Substrings of the errors that torch's batch norm and spconv raise for a level of fewer than two points.
_TOO_FEW_POINTS_MESSAGES = ("more than 1 value per channel", "spatial shape", "points vanished")


class RetroSegmentor(nn.Module):
    """Combines a backbone, the Retro-FPN head and its loss, with the dict interface of Pointcept's segmentors.

    Args:
        backbone: Module that is called with the batch dict. Its classifier is replaced in place with
            `nn.Identity`; its other state dict keys are unchanged, under the prefix `backbone.`.
        family: Describes how to extract the backbone's feature pyramid.
        num_classes: Number of classes. By default, the number of output channels of the backbone's classifier.
        retro: Options of `RetroFPN`, which override `family.head`.
        loss: Loss over the levels. By default, cross-entropy that ignores the label -1.
        freeze_backbone: Train only the head. The backbone must hold trained weights, and runs in evaluation
            mode without autocast.

    Raises:
        InputError: The backbone has no decoder or does not match `family`, the class count is unknown, or an
            option is invalid. The backbone is then unchanged.
    """

    @accept_numpy_settings
    def __init__(
        self,
        backbone: nn.Module,
        family: Family,
        num_classes: int | None = None,
        retro: Mapping[str, Any] | None = None,
        loss: HierarchicalSupervisionLoss | None = None,
        freeze_backbone: bool = False,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.family = family
        self.taps = tuple(family.taps(backbone))
        if not self.taps:
            raise InputError("The backbone is encoder-only, but Retro-FPN requires a decoder. Set enc_mode=False.")
        check_options(retro or {}, HEAD_OPTIONS, "retro")
        check_modules(backbone, family, self.taps)
        num_classes = num_classes or _find_classifier_channels(backbone, family.classifier)
        if not num_classes:
            raise InputError("The backbone has no classifier to infer the class count from. Set num_classes.")
        head_options = {**family.get_head_defaults(len(self.taps)), **(retro or {})}
        # Fork the global generator, so that the data loader yields the same batches as for a baseline with this seed.
        with torch.random.fork_rng(devices=[]):
            head_seed = int(torch.randint(2**62, (), device="cpu"))
            torch.default_generator.manual_seed(head_seed)
            self.retro = RetroFPN([tap.channels for tap in self.taps], num_classes, **head_options)
        self.loss = loss or HierarchicalSupervisionLoss()
        self.loss.check_level_count(len(self.retro.classifiers))
        self.freeze_backbone = freeze_backbone
        self._unloaded_parameter_names: set[str] = set()
        # On a GPU, the values that `family` derives from a valid batch are checked only once, as that synchronises.
        self._are_levels_checked = self._are_links_checked = False
        # Modify the backbone last, so that an invalid setting leaves it unchanged.
        if family.classifier is not None:
            parent_name, _, child_name = family.classifier.rpartition(".")
            # DDP fails on unused parameters.
            setattr(backbone.get_submodule(parent_name), child_name, nn.Identity())
        if freeze_backbone:
            backbone.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "RetroSegmentor":
        """Set the training mode. A frozen backbone stays in evaluation mode.

        Args:
            mode: True for training, False for evaluation.

        Returns:
            This module.
        """
        super().train(mode)
        self.backbone.train(mode and not self.freeze_backbone)
        return self

    def forward(self, input_dict: Mapping[str, Any]) -> dict[str, Tensor]:
        """Compute the losses in training mode, or the logits in evaluation mode.

        Args:
            input_dict: Contains `coord` [N, 3] (or else `grid_coord`), `feat` [N, C], `offset` [B], and any other
                key that the backbone reads. The labels, `segment` [N], are required in training mode.

        Returns:
            In training mode, the total `loss` and its detached terms: the unweighted `loss_level<l>` of each
            supervised level, and the backbone's auxiliary losses. In evaluation mode, `seg_logits`
            [N, num_classes] and, if `segment` is present, the finest level's `loss`, which is comparable with
            a baseline's.

        Raises:
            InputError: The batch or its labels are invalid, or a frozen backbone's weights were not loaded.
        """
        if self.training:
            self.check_backbone_loaded()
            if "segment" not in input_dict:
                raise InputError("Training requires labels in input_dict['segment']. To predict, call eval() first.")
        pyramid = self.read_pyramid(input_dict)
        graph = self._build_graph(pyramid)
        logits = self.retro(graph, finest_only=not self.training)

        if self.training:
            return self._compute_training_losses(pyramid, graph, logits, input_dict["segment"].long())

        if "segment" in input_dict:
            (loss,) = self.loss.compute_level_losses(logits, [input_dict["segment"].long()])
            return dict(loss=loss, seg_logits=logits[0])

        return dict(seg_logits=logits[0])

    def predict_levels(self, input_dict: Mapping[str, Any]) -> list[Tensor]:
        """Predict the input points' classes from each supervised level, by nearest-neighbour upsampling.

        Args:
            input_dict: A batch of N points, as for `forward`.

        Returns:
            One [N] tensor of class indices per supervised level, finest first.
        """
        graph = self._build_graph(self._run_backbone(input_dict, segment=None))
        logits = self.retro(graph)
        predictions = [logits[0].argmax(1)]
        for level, level_logits in zip(graph.levels[1:], logits[1:], strict=False):
            predictions.append(level_logits.argmax(1)[find_nearest_index(graph.levels[0], level)])
        return predictions

    def read_pyramid(self, input_dict: Mapping[str, Any]) -> Pyramid:
        """Validate a batch, with its labels if it has any, and run the backbone on it.

        Args:
            input_dict: A batch of N points, as for `forward`.

        Returns:
            The backbone's `levels`, finest first, and the parent indices (`clusters`) from its pooling layers.

        Raises:
            InputError: The batch is invalid or too small for the backbone, or the first tap does not output N rows.
        """
        return self._run_backbone(input_dict, input_dict.get("segment"))

    def _run_backbone(self, input_dict: Mapping[str, Any], segment: Tensor | None) -> Pyramid:
        """As `read_pyramid`, with the labels to validate in `segment`."""
        check_not_tracing("RetroSegmentor")
        label_checks = []
        if segment is not None and segment.numel():
            label_checks.append(make_label_check(segment.long(), self.retro.num_classes, self.loss.ignore_index))
        input_level = read_input(input_dict, label_checks)
        point_count = len(input_level.coord)
        if segment is not None and segment.shape != (point_count,):
            raise InputError(f"segment has shape {list(segment.shape)}; expected [{point_count}].")
        with contextlib.ExitStack() as stack:
            if self.freeze_backbone:
                # As in Pointcept's evaluation: in evaluation mode spconv does not cast its weights to half precision.
                stack.enter_context(torch.autocast(input_level.feat.device.type, enabled=False))
            try:
                pyramid = read_pyramid(self.backbone, self.family, self.taps, input_dict)
            except (ValueError, IndexError) as error:
                if not any(message in str(error) for message in _TOO_FEW_POINTS_MESSAGES):
                    raise
                raise InputError(
                    f"The backbone cannot run on this batch of {point_count} points, because a coarse level has "
                    "fewer than two points. Use larger scenes, a larger batch or a smaller voxel size. "
                    f"Original error: {error}"
                ) from error
        row_count = len(pyramid.levels[0].coord)
        if row_count != point_count:
            raise InputError(
                f"taps[0].module={self.taps[0].module!r} returned {row_count} rows; expected len(coord)={point_count}."
            )
        return pyramid

    def compute_labels(self, pyramid: Pyramid, segment: Tensor, graph: LevelGraph | None = None) -> list[Tensor]:
        """Propagate the input labels to the supervised levels.

        Args:
            pyramid: The result of `read_pyramid`.
            segment: [N] int64 labels of the input points.
            graph: The head's graph of `pyramid`, whose neighbours replace a second search.

        Returns:
            One [N_l] label tensor per supervised level, finest first, before subsampling.
        """
        link_count = len(self.retro.classifiers) - 1
        nearest_indices = [graph.get_nearest_index(depth) if graph else None for depth in range(link_count)]
        links = link_levels(self.family, self.taps, pyramid, nearest_indices)
        if not (self._are_links_checked and is_asynchronous(segment.device)):
            check_links(self.family, links)
            self._are_links_checked = True
        point_counts = [len(level.coord) for level in pyramid.levels[1 : link_count + 1]]
        return compute_level_labels(segment, links, point_counts, self.retro.num_classes, self.loss.ignore_index)

    def mark_backbone_unloaded(self) -> None:
        """Mark the backbone as randomly initialised: if frozen, it requires `load_state_dict` before training."""
        self._unloaded_parameter_names = {name for name, _ in self.backbone.named_parameters()}

    def check_backbone_loaded(self) -> None:
        """Check that a frozen backbone holds trained weights.

        Raises:
            InputError: The backbone is frozen, and a parameter has not been loaded since `mark_backbone_unloaded`.
        """
        names = self._unloaded_parameter_names
        if self.freeze_backbone and names:
            raise InputError(
                f"freeze_backbone=True, but {len(names)} backbone parameters were never loaded, such as "
                f"{min(names)!r}. Set weight to a checkpoint of this backbone, or set freeze_backbone=False."
            )

    def _build_graph(self, pyramid: Pyramid) -> LevelGraph:
        skips_check = self._are_levels_checked and is_asynchronous(pyramid.levels[0].coord.device)
        graph = self.retro.build_graph(pyramid.levels, check=not skips_check)
        self._are_levels_checked = True
        return graph

    def _compute_training_losses(
        self, pyramid: Pyramid, graph: LevelGraph, logits: Sequence[Tensor], segment: Tensor
    ) -> dict[str, Tensor]:
        """Return the total `loss` and its detached terms."""
        labels = [
            level_labels if row_index is None else level_labels[row_index]
            for level_labels, row_index in zip(
                self.compute_labels(pyramid, segment, graph), graph.row_indices, strict=False
            )
        ]
        level_losses = self.loss.compute_level_losses(logits, labels)
        backbone_losses = self.family.losses(self.backbone)

        total_loss = self.loss.sum_level_losses(level_losses)
        for loss in backbone_losses.values():
            total_loss = total_loss + loss

        terms = {f"loss_level{depth}": loss for depth, loss in enumerate(level_losses.detach())}
        terms.update(backbone_losses)
        detached_terms = {name: loss.detach() for name, loss in terms.items()}
        return dict(loss=total_loss, **detached_terms)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        # Pointcept loads with strict=False, so it would silently train from scratch on an unrelated checkpoint.
        checkpoint_keys = {key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)}
        if checkpoint_keys.isdisjoint(self.state_dict()):
            raise InputError(
                f"No checkpoint key matches this model: its keys include {sorted(state_dict)[:2]}, and the "
                f"model's include {list(self.state_dict())[:2]}. Use a checkpoint of the same backbone, or rename "
                "its keys (in Pointcept, with CheckpointLoader's keywords and replacement). Load a state dict "
                "without the 'backbone.' prefix into the backbone before wrapping it."
            )
        self._unloaded_parameter_names = {
            name for name in self._unloaded_parameter_names if f"backbone.{name}" not in checkpoint_keys
        }
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _find_classifier_channels(backbone: nn.Module, name: str | None) -> int | None:
    """Return the number of output channels of the last layer of the submodule `name`, or None if there is none."""
    if name is None:
        return None
    for layer in reversed(list(backbone.get_submodule(name).modules())):
        out_channels = getattr(layer, "out_features", None) or getattr(layer, "out_channels", None)
        if out_channels:
            return out_channels
    return None
