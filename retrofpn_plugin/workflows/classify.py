"""`retrofpn demo --task classify`: train and evaluate UFO-Net without Pointcept."""

import math
import time
from pathlib import Path

from rich.progress import Progress

from ..runs.records import ClassificationRecord
from ..runs.standalone_model import save_run
from ..runs.training.classification import Settings, train_classifier
from ..runs.training.datasets import load_shapes
from ..utils.atomic import refuse_existing, stage_output
from ..utils.outputs import check_writable_directory

RUN_DIRECTORY = "ufonet"
RESUME_CHECKPOINT_FILE = "ufonet-unfinished.pth"


def run_classifier(
    settings: Settings, out: Path, time_limit: float | None, progress: Progress
) -> ClassificationRecord | None:
    """Train UFO-Net, or resume the unfinished run in `out`, then evaluate and save it.

    Args:
        settings: The run's options. To resume, they must equal those of the unfinished run.
        out: The output directory. It holds `RESUME_CHECKPOINT_FILE` during training, and `RUN_DIRECTORY` afterwards.
        time_limit: Seconds after which training stops at the end of a step, or None for no limit.
        progress: Receives the progress bars.

    Returns:
        The saved record, or None if `time_limit` was reached.

    Raises:
        InputError: If the data is invalid, training diverges, or `out` is not writable, or holds a finished run or a
            checkpoint with different settings or data.
    """
    deadline = math.inf if time_limit is None else time.monotonic() + time_limit
    refuse_existing(out / RUN_DIRECTORY)
    check_writable_directory(out)
    data_root = None if settings.data is None else Path(settings.data)
    train_shapes = load_shapes(data_root, "train", settings.classes)
    test_shapes = load_shapes(data_root, "test", settings.classes)

    checkpoint_path = out / RESUME_CHECKPOINT_FILE
    result = train_classifier(settings, train_shapes, test_shapes, checkpoint_path, deadline, progress)
    if result is None:
        return None

    record, model = result
    with stage_output(out / RUN_DIRECTORY) as run_directory:
        save_run(run_directory, record, model)
    checkpoint_path.unlink()
    return record
