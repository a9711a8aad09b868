"""The commands that compare models: compare and report."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from .console import create_progress, print_table, split_names

Classes = Annotated[str | None, typer.Option(help="Average over these comma-separated classes only.")]


def compare(
    config: Annotated[Path, typer.Argument(help="A Pointcept config without Retro-FPN.")],
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="The number of seeds to train each model with.")] = 3,
    out: Annotated[Path, typer.Option("--out", "-o", help="The directory for the runs and the report.")] = Path("runs"),
    num_gpus: Annotated[int, typer.Option(min=1, help="Passed to tools/train.py.")] = 1,
    options: Annotated[list[str] | None, typer.Option(help="KEY=VALUE ... for both models.")] = None,
    baseline_options: Annotated[list[str] | None, typer.Option(help="KEY=VALUE ... for the baseline.")] = None,
    retro_options: Annotated[list[str] | None, typer.Option(help="KEY=VALUE ... for Retro-FPN.")] = None,
    classes: Classes = None,
) -> None:
    """Train a config with and without Retro-FPN, then report. Repeat the command to resume."""
    from ..report import page  # noqa: F401  (a missing extra fails now, and not after training)
    from ..workflows.compare import run_comparison

    shared_options = options or []
    with create_progress() as progress:
        run_directories = run_comparison(
            config_path=config,
            seed_count=seeds,
            baseline_options=shared_options + (baseline_options or []),
            retro_options=shared_options + (retro_options or []),
            num_gpus=num_gpus,
            output_directory=out,
            classes=split_names(classes),
            progress=progress,
        )
    print("Runs:", *(shlex.quote(str(directory)) for directory in run_directories), sep="\n  ")
    first_digest, last_digest = (run_directories[index].name.rpartition("-")[2] for index in (0, -1))
    report(run_directories, out / f"report-{first_digest}-{last_digest}.html", classes)


def expand_option_lists(args: list[str]) -> list[str]:
    """Rewrite Pointcept's syntax `--options a=1 b=2` as `--options a=1 --options b=2`, which typer parses."""
    expanded: list[str] = []
    for arg in args:
        follows_option_value = len(expanded) > 1 and expanded[-2].startswith("--") and expanded[-2].endswith("options")
        if follows_option_value and "=" in arg and not arg.startswith("-"):
            expanded.append(expanded[-2])
        expanded.append(arg)
    return expanded


def report(
    runs: Annotated[list[Path], typer.Argument(help="Runs of Pointcept or of the demo, or directories of them.")],
    out: Annotated[Path | None, typer.Option("--out", "-o", help="A .html, .md, .csv or .json file.")] = None,
    classes: Classes = None,
) -> None:
    """Compare finished runs: scores over seeds, paired differences, costs, and one scene in 3D."""
    from ..report.tables import build_terminal_tables, exceeds_terminal_width
    from ..workflows.report import write_report

    summary = write_report(runs, out, split_names(classes))
    tables = build_terminal_tables(summary)
    for table in tables:
        print(table.title)
        print_table(table.headings, table.rows, "right")
    for finding in tables[0].findings:
        print(finding)
    if out:
        print(f"Wrote {out}")
    elif exceeds_terminal_width(summary):
        print("For each class and the other costs, give fewer runs, or -o report.html.")
