"""Reading and validation of the package's JSON files, each of which has a `format_version`."""

import json
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from .errors import InputError, check_format

Record = TypeVar("Record")


def read_versioned_json(path: Path, max_version: int) -> dict[str, Any]:
    """Return the JSON object in `path`, without its `format_version`.

    Raises:
        InputError: The file is not a JSON object with a `format_version` of at most `max_version`.
    """
    try:
        fields = json.loads(path.read_bytes())
        check_format(path, fields.pop("format_version"), max_version)
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is corrupt, or was not written by retrofpn: {error!r}") from error
    return fields


def validate_fields(path: Path, fields: dict[str, Any], record_type: type[Record]) -> Record:
    """Return `fields`, which were read from `path`, as an instance of the dataclass `record_type`.

    Raises:
        InputError: A field is missing or invalid. The message names `path` and the first such field.
    """
    try:
        return pydantic.TypeAdapter(record_type).validate_python(fields)
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        detail = ": ".join(map(str, [*first_error["loc"], first_error["msg"]]))
        raise InputError(f"{path} is corrupt. {detail}.") from error


def check_class_columns(class_names: list[str], **columns: list) -> None:
    """Raise ValueError, which pydantic reports, unless `class_names` is non-empty and each column has its length."""
    for key, values in columns.items():
        if len(values) != len(class_names) or not class_names:
            raise ValueError(f"{key} has {len(values)} entries, for {len(class_names)} class_names")
