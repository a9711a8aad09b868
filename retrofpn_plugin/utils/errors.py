"""The exception for invalid user input, and the checks that several layers share."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Invalid data or settings. The message names the cause and the fix."""


def check_options(names: Iterable[str], valid_names: Iterable[str], owner: str) -> None:
    """Raise InputError for the first of `names` that is not valid, and suggest the closest valid name.

    Args:
        names: The option names that the user passed.
        valid_names: The option names that are accepted.
        owner: What accepts the options, as the subject of the error message.
    """
    valid_names = sorted(valid_names)
    for name in names:
        if name not in valid_names:
            matches = difflib.get_close_matches(name, valid_names, n=1, cutoff=0.5)
            hint = f" Did you mean {matches[0]!r}?" if matches else ""
            raise InputError(f"{owner} has no option {name!r}.{hint} Its options are {', '.join(valid_names)}.")


def check_format(source: object, version: int, max_version: int) -> None:
    """Raise InputError, naming `source`, if its format `version` exceeds `max_version`."""
    if version > max_version:
        raise InputError(
            f"{source} has format version {version}, from a newer release; this release reads up to {max_version}. "
            "Upgrade retrofpn-plugin."
        )
