"""The commands that read a user's point cloud files: prepare and predict."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .console import create_progress, print_table

if TYPE_CHECKING:
    from ..workflows.prepare import DatasetSummary

FilesArgument = Annotated[list[Path], typer.Argument(help="Point cloud files.")]
UnitsOption = Annotated[
    str | None,
    typer.Option(help="metres, feet, us-feet or degrees, or HORIZONTAL,VERTICAL. Default: the file's, else metres."),
]


def prepare(
    files: FilesArgument,
    output_directory: Annotated[Path, typer.Option("--out", "-o", help="A new or empty directory for the data set.")],
    label_field: Annotated[
        str | None, typer.Option("--label", help="The field with the labels. Default in LAS: classification.")
    ] = None,
    class_options: Annotated[
        list[str] | None, typer.Option("--class", help="NAME=CODE,CODE names a class and merges its codes. Repeatable.")
    ] = None,
    ignore_options: Annotated[
        list[str] | None, typer.Option("--ignore", help="Codes to exclude from training and evaluation, such as 0,1.")
    ] = None,
    grid_size: Annotated[
        float | None, typer.Option(min=1e-9, help="Voxel size in metres. Default: estimated from the point density.")
    ] = None,
    validation_fraction: Annotated[
        float, typer.Option("--val-share", min=0.01, max=0.9, help="Fraction of the areas for validation.")
    ] = 0.2,
    units: UnitsOption = None,
    split_by: Annotated[
        str | None, typer.Option("--split", help="area, or file if each file has its own coordinate frame.")
    ] = None,
) -> None:
    """Convert labelled LAS, LAZ or PLY files to a data set, with configs that train on it."""
    from ..workflows.prepare import prepare_dataset

    with create_progress() as progress:
        summary = prepare_dataset(
            files,
            output_directory,
            progress,
            label_field=label_field,
            class_options=class_options or [],
            ignore_options=ignore_options or [],
            grid_size=grid_size,
            validation_fraction=validation_fraction,
            units=units,
            split_by=split_by,
        )
    _print_dataset_summary(summary)
    print(f"Next: retrofpn compare {shlex.quote(str(output_directory / 'baseline.py'))} --seeds 3")
    print(f"Or without Pointcept: retrofpn demo --data {shlex.quote(str(output_directory))}")


def predict(
    run: Annotated[Path, typer.Argument(help="The run directory, from Pointcept or the demo.")],
    files: FilesArgument,
    output_path: Annotated[Path, typer.Option("--out", "-o", help="The output directory or, for one input, file.")],
    classification: Annotated[bool, typer.Option(help="Also overwrite the classification field of LAS files.")] = False,
    units: UnitsOption = None,
    tile_points: Annotated[
        int | None, typer.Option(min=1000, help="Maximum points per tile. Lower it to save memory.")
    ] = None,
    intensity_scale: Annotated[
        float, typer.Option(help="Multiplies intensity, for a scanner with another range than the training scans'.")
    ] = 1.0,
    allow_unfinished: Annotated[bool, typer.Option(help="Accept a run that stopped before its last epoch.")] = False,
) -> None:
    """Label LAS, LAZ, PLY or KITTI .bin files, keeping every point and field."""
    from ..workflows.predict import predict_files

    with create_progress() as progress:
        outputs = predict_files(
            run,
            files,
            output_path,
            progress,
            units=units,
            overwrite_classification=classification,
            tile_points=tile_points,
            intensity_scale=intensity_scale,
            allow_unfinished=allow_unfinished,
        )
        for path, field_names in outputs:
            if field_names is None:
                message = f"Kept {path}, which an interrupted call completed"
            else:
                message = f"Wrote {path} with {', '.join(field_names)}"
            progress.console.print(message, markup=False, soft_wrap=True)


def _print_dataset_summary(summary: "DatasetSummary") -> None:
    classes, class_counts, scene_counts = summary.classes, summary.class_counts, summary.scene_counts
    rows = [
        [name, ",".join(map(str, codes)), f"{train_count:,}", f"{val_count:,}"]
        for name, codes, train_count, val_count in zip(
            classes.names, classes.codes, class_counts["train"], class_counts["val"], strict=True
        )
    ]
    print_table(["Class", "Codes", "Training points", "Validation points"], rows, "right")
    if any(0 in counts for counts in class_counts.values()):
        print("A class that is absent from a split scores 0. Merge it with --class, or exclude it with --ignore.")
    print(
        f"{scene_counts['train']} training and {scene_counts['val']} validation scenes, "
        f"voxel size {summary.grid_size:g} m."
    )
    print(f"Model inputs, from the fields that every file has: {', '.join(['coordinates', *summary.asset_keys])}.")
    if summary.flagged_count:
        print(f"Excluded {summary.flagged_count:,} withheld or noise points. To keep class 7 or 18, use --class.")
    if summary.stray_count:
        print(f"Excluded {summary.stray_count:,} stray points, below the ground or far from the rest.")
    for warning in summary.warnings:
        print(warning, file=sys.stderr)
