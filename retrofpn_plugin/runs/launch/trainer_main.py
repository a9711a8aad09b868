"""The trainer's entry point: `python -m <this module> RUN_DIRECTORY SCRIPT ARGS...`.

It is `retrofpn run SCRIPT ARGS...` under the run directory's lock. The trainer holds the lock itself, so the lock
stays held if `retrofpn compare` is killed and the trainer is not.
"""

import sys
from pathlib import Path

from ...utils.errors import InputError
from .lock import lock_run_directory


def main() -> None:
    run_directory, script, *arguments = sys.argv[1:]
    try:
        with lock_run_directory(Path(run_directory)):
            from ...host.launcher import run_script  # imports torch, which takes seconds, so lock first

            run_script(Path(script), arguments)
    except InputError as error:
        sys.exit(f"retrofpn: {error}")


if __name__ == "__main__":
    main()
