"""The commands that set up and run Pointcept."""

import shlex
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from .console import print_table


def doctor() -> None:
    """Show which implementation of each dependency runs, train each backbone family for a step, and list fixes."""
    from ..host.doctor import diagnose

    findings = list(diagnose())
    print_table(["", "State"], [(finding.subject, finding.state) for finding in findings], "left")
    # Outside the table, so that a command can be copied whole.
    for fix in dict.fromkeys(finding.fix for finding in findings if finding.fix):
        print(f"{', '.join(finding.subject for finding in findings if finding.fix == fix)}:\n    {fix}")
    if any(finding.is_failure for finding in findings):
        raise typer.Exit(1)


def install_configs(pointcept_dir: Annotated[Path, typer.Argument(help="A Pointcept checkout.")]) -> None:
    """Copy our configs beside the stock ones. A file that you changed is never overwritten."""
    from ..host.config_installation import install_configs

    install_statuses = install_configs(pointcept_dir)
    for name, status in install_statuses.items():
        if status != "current":
            print(
                f"{status:8}configs/{name}" + (" (you changed it; delete it to get ours)" if status == "kept" else "")
            )
    print(", ".join(f"{count} {status}" for status, count in Counter(install_statuses.values()).items()))


def run(
    script: Annotated[Path, typer.Argument(help="A script of Pointcept, such as tools/train.py.")],
    args: Annotated[list[str] | None, typer.Argument(help="Passed on to the script.")] = None,
) -> None:
    """Run an unedited Pointcept script, with shims for the compiled dependencies or the GPU that it lacks."""
    from ..host.launcher import run_script

    run_script(script, args or [])


def convert(
    checkpoint: Annotated[Path, typer.Argument(help="The authors' Point Transformer V2 checkpoint.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The checkpoint to write.")],
) -> None:
    """Convert the authors' published ScanNet checkpoint to one that tools/test.py loads."""
    from ..workflows.convert import CONFIG, convert_checkpoint

    convert_checkpoint(checkpoint, out)
    print(f"Wrote {out}. It needs the features of its own config:")
    print(f"  retrofpn run tools/test.py --config-file {CONFIG} --options \\")
    print(f"      weight={shlex.quote(str(out.resolve()))} save_path=exp/authors")
