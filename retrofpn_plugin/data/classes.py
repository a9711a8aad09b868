"""The mapping from the class codes in a user's files to class indices and names."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..utils.errors import InputError
from .scenes import IGNORE_INDEX, MAX_CLASSES

# The LAS specification's names for the values of the `classification` field.
ASPRS_CLASS_NAMES = {
    0: "never classified",
    1: "unclassified",
    2: "ground",
    3: "low vegetation",
    4: "medium vegetation",
    5: "high vegetation",
    6: "building",
    7: "low noise",
    9: "water",
    10: "rail",
    11: "road surface",
    13: "wire guard",
    14: "wire conductor",
    15: "transmission tower",
    16: "wire connector",
    17: "bridge deck",
    18: "high noise",
    19: "overhead structure",
    20: "ignored ground",
    21: "snow",
    22: "temporal exclusion",
}


@dataclass(frozen=True)
class ClassMapping:
    """The classes of a data set, in order of class index.

    Attributes:
        names: The name of each class.
        codes: The user's codes that each class merges. Predictions are written with the first.
    """

    names: list[str]
    codes: list[list[int]]

    def encode_labels(self, labels: np.ndarray) -> np.ndarray:
        """Convert [N] class codes to [N] int16 class indices. Codes of no class become IGNORE_INDEX."""
        unique_codes, inverse = np.unique(labels, return_inverse=True)
        index_by_code = {code: index for index, codes in enumerate(self.codes) for code in codes}
        return np.array([index_by_code.get(code, IGNORE_INDEX) for code in unique_codes.tolist()], np.int16)[inverse]


def build_class_mapping(
    present_codes: Sequence[int], class_options: Sequence[str], ignore_options: Sequence[str], use_asprs_names: bool
) -> ClassMapping:
    """Build the classes from the command's options. Every other non-negative code becomes a class of its own.

    Args:
        present_codes: The distinct codes in the files, in ascending order.
        class_options: The values of --class, each NAME=CODE,CODE.
        ignore_options: The values of --ignore, each CODE,CODE.
        use_asprs_names: Name the other classes as the LAS specification does, instead of "class CODE".

    Returns:
        The classes, sorted by their first code.
    """
    ignored_codes = [code for text in ignore_options for code in _parse_codes(text, "--ignore")]
    codes_by_name = parse_class_options(class_options)
    listed_codes = ignored_codes + [code for codes in codes_by_name.values() for code in codes]
    if duplicate_codes := {code for code in listed_codes if listed_codes.count(code) > 1}:
        raise InputError(f"The code {min(duplicate_codes)} occurs more than once in --class and --ignore.")
    for name, codes in codes_by_name.items():
        if set(codes).isdisjoint(present_codes):
            raise InputError(
                f"No point has a code of --class {name}. The files contain {', '.join(map(str, present_codes[:50]))}."
            )
    default_names = ASPRS_CLASS_NAMES if use_asprs_names else {}
    for code in present_codes:
        if code >= 0 and code not in listed_codes:
            name = default_names.get(code, f"class {code}")
            codes_by_name[f"{name} ({code})" if name in codes_by_name else name] = [code]
    if not 2 <= len(codes_by_name) <= MAX_CLASSES:
        raise InputError(
            f"The labels define {len(codes_by_name):,} classes; expected 2 to {MAX_CLASSES:,}. Check --label."
        )
    names = sorted(codes_by_name, key=lambda name: codes_by_name[name][0])
    return ClassMapping(names, [codes_by_name[name] for name in names])


def parse_class_options(class_options: Sequence[str]) -> dict[str, list[int]]:
    """Return the codes of each class name, from the values of --class."""
    codes_by_name = {}
    for text in class_options:
        name, _, codes_text = text.rpartition("=")
        # The host expands {{...}} anywhere in a config, and writes class names into single lines of its log.
        if not name or not name.isprintable() or "{{" in name or name in codes_by_name:
            raise InputError(f"--class {text!r} must be NAME=CODE,CODE, with a unique, printable name without '{{{{'.")
        codes_by_name[name] = _parse_codes(codes_text, "--class")
    return codes_by_name


def _parse_codes(text: str, option_name: str) -> list[int]:
    try:
        return [int(code) for code in text.split(",")]
    except ValueError as error:
        raise InputError(f"{option_name} takes comma-separated integers, not {text!r}.") from error
