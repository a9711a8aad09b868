"""The checkpoint from which an unfinished run resumes."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from ...checkpoints import check_finite_weights, write_checkpoint
from ...utils.errors import InputError, check_format
from .loop import History

FORMAT_VERSION = 1


@dataclass(frozen=True)
class ResumeCheckpoint:
    """A file that holds a run's weights, optimiser state, scheduler state and history.

    Attributes:
        path: The file, which need not exist.
        settings: The run's options by name. They are stored, and must be equal when the run resumes.
        data_digest: A hash of the training data, which is stored and compared likewise.
    """

    path: Path
    settings: Mapping[str, Any]
    data_digest: str

    def save(self, model: nn.Module, scheduler: LRScheduler, history: History) -> None:
        """Atomically replace the file with the state of `model`, `scheduler`, its optimiser and `history`."""
        write_checkpoint(
            self.path,
            format_version=FORMAT_VERSION,
            settings=dict(self.settings),
            data_digest=self.data_digest,
            history=dataclasses.asdict(history),
            state_dict=model.state_dict(),
            optimizer=scheduler.optimizer.state_dict(),
            scheduler=scheduler.state_dict(),
        )

    def restore(self, model: nn.Module, scheduler: LRScheduler) -> History:
        """Load the saved state into `model`, `scheduler` and its optimiser.

        Returns:
            The saved history. If the file does not exist, nothing is loaded and the history is empty.

        Raises:
            InputError: If the file is unreadable, has a newer format or non-finite weights, or was saved with
                different settings or data.
        """
        if not self.path.exists():
            return History()
        try:
            saved = torch.load(self.path, "cpu", weights_only=True)
            format_version = saved["format_version"]
        except Exception as error:  # A corrupt pickle can raise any exception type.
            raise InputError(f"Cannot resume from {self.path}: {error!r}. Delete it to start again.") from error
        check_format(self.path, format_version, FORMAT_VERSION)
        self._check_settings(saved["settings"])
        if saved.get("data_digest", self.data_digest) != self.data_digest:  # absent up to 0.2.0
            raise InputError(
                f"The training data has changed since {self.path} was saved. Pass a different --out to start a new run."
            )
        check_finite_weights(saved["state_dict"], self.path)
        model.load_state_dict(saved["state_dict"])
        scheduler.optimizer.load_state_dict(saved["optimizer"])
        scheduler.load_state_dict(saved["scheduler"])
        return History(**saved["history"])

    def _check_settings(self, saved_settings: Mapping[str, Any]) -> None:
        differences = [
            f"{name}={saved_settings[name]!r} (requested {value!r})"
            for name, value in self.settings.items()
            if saved_settings[name] != value
        ]
        if differences:
            raise InputError(
                f"{self.path} was saved with {', '.join(differences)}. "
                "Pass the saved values to resume, or a different --out to start a new run."
            )
