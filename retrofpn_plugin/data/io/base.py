"""The base class of all file formats: coordinates in metres, and other fields in the host's units."""

import abc
import itertools
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from ...utils.atomic import get_file_signature
from ...utils.errors import InputError
from .units import Units, convert_to_metres, parse_units

# The alternative field names of each asset, as `_normalise_field_name` returns them.
ASSET_FIELD_NAMES: dict[str, list[tuple[str, ...]]] = {
    "strength": [("intensity",), ("remission",), ("reflectance",)],
    "color": [("red", "green", "blue"), ("r", "g", "b"), ("diffuse_red", "diffuse_green", "diffuse_blue")],
    "normal": [("nx", "ny", "nz"), ("normalx", "normaly", "normalz")],
}
LABEL_FIELD_NAMES = ("label", "class", "classification")
UNLABELLED_CODE = -1
OUTLIER_FRACTION = 0.01  # of the non-zero colour values, which may exceed the range without changing it


class PointCloudFile(abc.ABC):
    """A file of N points. A subclass reads its header in `__init__`, and raises InputError there if it is invalid.

    Attributes:
        output_suffixes: The suffixes that `write_predictions` supports.
        classification_field: The format's standard field of ASPRS class codes, if it has one. It is the default
            label field, and the field that `predict --classification` overwrites.
    """

    output_suffixes: ClassVar[tuple[str, ...]]
    classification_field: ClassVar[str | None] = None

    def __init__(self, path: Path) -> None:
        self.path = path
        self._signature = get_file_signature(path)
        self._normal_rotation: np.ndarray | None = None

    @classmethod
    @abc.abstractmethod
    def read_point_count(cls, path: Path) -> int:
        """Return the number of points that `path` declares, without reading them."""

    @abc.abstractmethod
    def load_points(self) -> None:
        """Read the points, or raise InputError. Before this call, only `field_names` and the checks are usable."""

    @property
    def noise(self) -> np.ndarray:
        """[N] bool: whether the file flags each point as withheld or as noise. All False if the format has no flags."""
        return np.zeros(len(self.read_field(self.field_names[0])), bool)

    @property
    @abc.abstractmethod
    def field_names(self) -> Sequence[str]:
        """The names of the per-point fields, as the file spells them."""

    @abc.abstractmethod
    def read_field(self, name: str) -> np.ndarray:
        """Return the [N] values of one of `field_names`."""

    @abc.abstractmethod
    def write_predictions(
        self, path: Path, prediction: np.ndarray, confidence: np.ndarray, overwrite_classification: bool
    ) -> Sequence[str]:
        """Write a copy of this file with the predictions added.

        Args:
            path: The output path, with one of `output_suffixes`.
            prediction: [N] integer class codes.
            confidence: [N] float32 probabilities.
            overwrite_classification: Also store `prediction` in `classification_field`.

        Returns:
            The names of the fields that were added or overwritten.
        """

    @classmethod
    def get_output_name(cls, input_path: Path) -> str:
        """Return the name that the predictions for `input_path` get in an output directory."""
        return input_path.name

    def check_class_codes(self, class_codes: Sequence[int]) -> None:
        """Raise InputError unless `classification_field` can store every one of `class_codes`."""
        raise InputError(f"{self.path} has no standard classification field. Omit --classification.")

    def check_output_format(self, path: Path) -> None:  # noqa: B027 - most formats can write all that they read
        """Raise InputError if `write_predictions` cannot write this file to `path`. Call it before the inference."""

    def read_raw_coordinates(self) -> np.ndarray:
        """Return [N, 3] float64 coordinates in the file's units."""
        names = self._find_fields("xyz")
        if names is None:
            raise InputError(f"{self.path} has no x, y and z fields. Its fields are {', '.join(self.field_names)}.")
        return np.column_stack([self.read_field(name) for name in names]).astype(np.float64)

    def read_units(self, coord: np.ndarray) -> Units | None:
        """Return the units that the file declares, or None. Its [N, 3] raw `coord` resolve contradictions."""
        return None

    def read_coordinates(self, units: str | None, utm_zones: set[int] | None = None) -> np.ndarray:
        """Return [N, 3] float64 coordinates in metres.

        Args:
            units: The value of --units, which overrides the units that the file declares.
            utm_zones: The zones of files that were read earlier; see `convert_to_metres`.
        """
        coord = self.read_raw_coordinates()
        if len(coord) == 0:
            raise InputError(f"{self.path} has no points.")
        if invalid_count := int((~np.isfinite(coord).all(1)).sum()):
            raise InputError(f"{self.path} has {invalid_count:,} points with NaN or infinite coordinates. Remove them.")
        source_units = parse_units(units) if units else self.read_units(coord)
        utm_zones = set() if utm_zones is None else utm_zones
        self._normal_rotation = convert_to_metres(coord, source_units, str(self.path), utm_zones)
        return coord

    def read_asset(self, key: str) -> np.ndarray | None:
        """Read "strength", "color" or "normal". Normals are in the frame of the last `read_coordinates`.

        Returns:
            [N, width] float32 values, with colour from 0 to 255. None if the fields are absent, or are all zero as
            unused LAS fields are. A normal that is not finite becomes zero, and any other such value becomes the
            median of its field.
        """
        names = next(filter(None, map(self._find_fields, ASSET_FIELD_NAMES[key])), None)
        if names is None:
            return None
        values = np.column_stack([self.read_field(name) for name in names])
        if values.shape[1] != len(names):
            return None  # an array field of that name
        if key == "normal":
            values[~np.isfinite(values).all(1)] = 0
            if self._normal_rotation is not None:
                values = values @ self._normal_rotation.T
        else:
            _replace_non_finite_values(values)
        if key == "color":
            values = _convert_to_8_bit_range(values)
        return values.astype(np.float32) if values.any() else None

    def read_labels(self, label_field: str | None) -> np.ndarray:
        """Return the [N] int64 class codes in `label_field`, with UNLABELLED_CODE for NaN and for `no_data`.

        The default is `classification_field`, or else the only field that has one of LABEL_FIELD_NAMES.
        """
        name = self._find_label_field(label_field or self.classification_field)
        values = self.read_field(name)
        if values.dtype.kind == "f":
            values = np.where(np.isnan(values), UNLABELLED_CODE, values)
        if values.ndim != 1 or not ((np.abs(values) < 2**31).all() and np.array_equal(values, np.round(values))):
            raise InputError(
                f"The field {name} of {self.path} is not one 32-bit integer per point. Select another with --label."
            )
        return values.astype(np.int64)

    def _create_prediction_fields(self, prediction: np.ndarray, confidence: np.ndarray) -> dict[str, np.ndarray]:
        """Return the fields to add, under names that the file does not use."""
        used_names = {_normalise_field_name(field) for field in self.field_names}
        return {
            make_unique_name("prediction", used_names): prediction.astype("<i4"),
            make_unique_name("confidence", used_names): np.ascontiguousarray(confidence, "<f4"),
        }

    def _check_input_is_unchanged(self) -> None:
        """For a writer that copies from the input file, at offsets that were read before the inference."""
        if get_file_signature(self.path) != self._signature:
            raise InputError(f"{self.path} was modified after it was read. Repeat the command.")

    def _find_label_field(self, requested_name: str | None) -> str:
        if requested_name and requested_name in self.field_names:
            return requested_name
        candidates = (_normalise_field_name(requested_name),) if requested_name else LABEL_FIELD_NAMES
        matches = [name for name in self.field_names if _normalise_field_name(name) in candidates]
        if len(matches) == 1:
            return matches[0]
        problem = f"several label fields, {' and '.join(matches)}" if matches else f"no field {' or '.join(candidates)}"
        raise InputError(f"{self.path} has {problem}. Select one with --label from {', '.join(self.field_names)}.")

    def _find_fields(self, normalised_names: Iterable[str]) -> list[str] | None:
        """Return the file's spelling of each name, or None if one is absent. The first matching field is used."""
        spellings = {_normalise_field_name(name): name for name in reversed(self.field_names)}
        if not all(name in spellings for name in normalised_names):
            return None
        return [spellings[name] for name in normalised_names]


def decode_field_name(name: bytes) -> str:
    """Decode UTF-8 or, if `name` is not valid as that, Latin-1. Neither LAS nor PLY declares an encoding."""
    try:
        return name.decode()
    except UnicodeDecodeError:
        return name.decode("latin-1")


def make_unique_name(name: str, used_names: Container[str]) -> str:
    """Return the first of NAME, NAME_2, NAME_3, ... that is not in `used_names`."""
    candidates = itertools.chain([name], (f"{name}_{index}" for index in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in used_names)


def _normalise_field_name(name: str) -> str:
    """Return `name` in lower case and without CloudCompare's prefix."""
    return name.lower().removeprefix("scalar_")


def _replace_non_finite_values(values: np.ndarray) -> None:
    """Replace NaN and infinity in each column of [N, width] `values` with its median, or with 0 if it has none."""
    for column in values.T:
        if not (is_finite := np.isfinite(column)).all():
            column[~is_finite] = np.median(column[is_finite]) if is_finite.any() else 0


def _convert_to_8_bit_range(color: np.ndarray) -> np.ndarray:
    """Rescale from the smallest of the ranges 1, 255 and 65535 that fits, and clip.

    A range fits if all values but the outliers are within it. Filtering and rounding overshoot, so floats may reach
    twice its maximum, and integers 256.
    """
    max_outlier_count = OUTLIER_FRACTION * np.count_nonzero(color)
    is_float = color.dtype.kind == "f"
    is_over_8_bits = np.count_nonzero(color > (2 * 255 if is_float else 256)) > max_outlier_count
    if is_over_8_bits or np.count_nonzero((color > 0) & (color <= 255)) <= max_outlier_count:  # or only 0 and 256
        color = color.astype(np.float32) // 256  # exact whether 8-bit values were multiplied by 256 or by 257
    elif is_float and np.count_nonzero(color > 2) <= max_outlier_count:
        color = (color * 255).round()
    return color.astype(np.float32).clip(0, 255)
