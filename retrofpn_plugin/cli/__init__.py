"""The `retrofpn` command. Each command imports its workflow when called, so that `--help` is fast."""

import signal
import sys

import typer

from ..utils.errors import InputError
from . import comparison, data, demo, host

TOOLS_EXTRA_MODULES = ("jinja2", "laspy", "matplotlib", "plotly", "plyfile", "pyproj")

app = typer.Typer(
    help="Retro-FPN for Pointcept.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
app.command()(demo.demo)
app.command()(host.doctor)
app.command()(host.install_configs)
app.command(context_settings=dict(allow_interspersed_args=False, ignore_unknown_options=True))(host.run)
app.command()(data.prepare)
app.command()(comparison.compare)
app.command()(comparison.report)
app.command()(data.predict)
app.command()(host.convert)


def main() -> None:
    args = sys.argv[1:]
    is_script_command = args[:1] == ["run"]
    if not is_script_command:
        # Unwind as on Ctrl-C, so that staged files are removed and a child trainer is terminated.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(comparison.expand_option_lists(args) if args[:1] == ["compare"] else args, prog_name="retrofpn")
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        if is_script_command or package not in TOOLS_EXTRA_MODULES:
            raise
        sys.exit(f'retrofpn: {args[0]} needs {package}, from the extra [tools]: pip install "path/to/clone[tools]"')
    except (MemoryError, RuntimeError) as error:
        if is_script_command or not _is_out_of_memory(error):
            raise
        remedy = "Lower --tile-points, or split the file." if args[0] == "predict" else "Use fewer or smaller files."
        sys.exit(f"retrofpn: {args[0]} ran out of memory. {remedy} {error}".rstrip())
    except (InputError, OSError) as error:
        if is_script_command and isinstance(error, OSError):
            raise  # the script's own, which needs its traceback
        sys.exit(f"retrofpn: {error}")


def _is_out_of_memory(error: Exception) -> bool:
    """torch raises OutOfMemoryError on a GPU, and on a CPU a plain RuntimeError that names its allocator."""
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError" or "CPUAllocator" in str(error)
