"""Arguments and console output of `retrofpn demo`."""

import enum
import math
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..utils.errors import InputError
from .console import create_progress, print_table, split_names

if TYPE_CHECKING:
    from ..runs.records import ClassificationRecord, SegmentationRecord
    from ..workflows.classify import Settings

DEFAULT_STEPS = 200
DEFAULT_VOTES = 10


class Task(str, enum.Enum):
    """The values of `--task`."""

    segment = "segment"
    classify = "classify"


def _make_classification_option(help_text: str, **constraints: Any) -> Any:
    return typer.Option(help=help_text, rich_help_panel="With --task classify", **constraints)


def demo(
    task: Annotated[
        Task, typer.Option(help="segment trains KPFCNN with and without Retro-FPN; classify trains UFO-Net.")
    ] = Task.segment,
    data: Annotated[
        Path | None,
        typer.Option(
            help="Data set directory in Pointcept's SemanticKITTI, default or ModelNet40 layout. "
            "Default: generated data."
        ),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            min=1, help=f"Training steps per model. Default: {DEFAULT_STEPS}, or more for segmentation with --data."
        ),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Output directory. Default: a new directory in runs/.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32, help="Random seed for the weights and the batches.")] = 0,
    grid_size: Annotated[
        float | None, typer.Option(min=1e-9, help="Voxel size for segmentation. Default: derived from the data.")
    ] = None,
    epochs: Annotated[
        int | None, _make_classification_option("Training epochs; overrides --steps. The paper uses 300.", min=1)
    ] = None,
    classes: Annotated[
        str | None, _make_classification_option("Comma-separated names of the classes to use. Default: all.")
    ] = None,
    votes: Annotated[
        int | None,
        _make_classification_option(f"Forward passes per test shape, for voting. Default: {DEFAULT_VOTES}.", min=1),
    ] = None,
    time_limit: Annotated[
        float | None,
        _make_classification_option("Save a resumable checkpoint and stop after this many seconds.", min=0),
    ] = None,
    bfloat16: Annotated[bool, _make_classification_option("Train and evaluate under bfloat16 autocast.")] = False,
) -> None:
    """Train and evaluate a model on one device, without Pointcept."""
    from ..data.hyperparameters import TRAINING_STEPS
    from ..workflows.demo import choose_output_directory

    classification_options = {
        "--epochs": epochs,
        "--classes": classes,
        "--votes": votes,
        "--time-limit": time_limit,
        "--bfloat16": bfloat16 or None,
    }
    _check_task_options(task, Task.classify, classification_options)
    _check_task_options(task, Task.segment, {"--grid-size": grid_size})
    if grid_size is not None and not math.isfinite(grid_size):
        raise InputError(f"--grid-size must be finite, not {grid_size}.")
    steps = steps or (TRAINING_STEPS if data and task is Task.segment else DEFAULT_STEPS)
    if task is Task.segment:
        _run_segmentation(data, steps, seed, grid_size, choose_output_directory(out))
    else:
        from ..workflows.classify import Settings

        data_root = None if data is None else str(data)
        settings = Settings(data_root, split_names(classes), steps, epochs, votes or DEFAULT_VOTES, seed, bfloat16)
        _run_classification(settings, out or choose_output_directory(None), time_limit)


def _check_task_options(task: Task, required_task: Task, options: Mapping[str, object]) -> None:
    """Raise `InputError` if one of `options`, which apply only to `required_task`, is not None for another task."""
    names = [name for name, value in options.items() if value is not None]
    if names and task is not required_task:
        raise InputError(f"--task {task.value} does not accept {', '.join(names)}. Pass --task {required_task.value}.")


def _run_segmentation(data: Path | None, steps: int, seed: int, grid_size: float | None, out: Path) -> None:
    from ..runs.training.datasets import select_validation_scenes
    from ..workflows.demo import IMAGE_FILE, LABELLED_CLOUD_FILE, REPORT_FILE, load_dataset, run_demo

    dataset = load_dataset(data)
    print(f"Data: {dataset.description}.")
    evaluated_count = len(select_validation_scenes(dataset))
    print(f"Training on {len(dataset.train)} scenes, evaluating on {evaluated_count} of {len(dataset.val)}.")
    with create_progress() as progress:
        records = run_demo(dataset, steps, seed, grid_size, out, progress)
    _print_segmentation_table(list(records.values()), steps)
    print("mIoU averages all classes, with 0 for an absent one. With one seed, a difference of a few points is noise.")
    if data is None:
        print("Generated scenes verify the installation. They do not show whether the head helps on real data.")
    print(f"Saved {out / 'baseline'}, {out / 'retrofpn'} and {out / IMAGE_FILE}")
    print(f"Report: {out / REPORT_FILE}")
    print(f"Labelled point cloud: {out / LABELLED_CLOUD_FILE}")


def _print_segmentation_table(records: "list[SegmentationRecord]", steps: int) -> None:
    rows = [["mIoU (%)", *(_format_percentage(record.mean_iou) for record in records)]]
    for class_name, *class_iou in zip(records[0].class_names, *(record.iou for record in records), strict=True):
        rows.append([f"  {class_name}", *("absent" if iou is None else _format_percentage(iou) for iou in class_iou)])
    rows.append(["Parameters", *(f"{record.parameters:,}" for record in records)])
    rows.append(["Step time (s)", *(f"{record.step_seconds:.3f}" for record in records)])
    print_table([f"Validation after {steps} steps", "Baseline", "Retro-FPN"], rows, "right")


def _run_classification(settings: "Settings", out: Path, time_limit: float | None) -> None:
    from ..workflows.classify import RUN_DIRECTORY, run_classifier

    print(f"Data: {settings.data or 'generated shapes, not real data, with fewer points and centres than the paper'}.")
    with create_progress() as progress:
        record = run_classifier(settings, out, time_limit, progress)
    if record is None:
        print(f"Stopped at the time limit. To resume, repeat the command with --out {shlex.quote(str(out))}")
        return
    _print_classification_table(record)
    print(f"{record.parameters:,} parameters, {record.step_seconds:.2f} s per step. Saved {out / RUN_DIRECTORY}")


def _print_classification_table(record: "ClassificationRecord") -> None:
    columns = [map(_format_percentage, record.compute_accuracy(voting=voting)) for voting in (False, True)]
    rows = zip(("Overall", "Class mean"), *columns, strict=True)
    headings = [f"Test accuracy (%) after {record.epochs:.1f} epochs", "No voting", f"{record.votes} votes"]
    print_table(headings, rows, "right")


def _format_percentage(fraction: float) -> str:
    return f"{100 * fraction:.1f}"
