"""PLY files, read and written with plyfile. ASCII vertex rows are read with NumPy, and their text is copied."""

import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

import numpy as np
from plyfile import PlyData, PlyElement, PlyListProperty, PlyParseError, PlyProperty

from ...utils.errors import InputError
from .base import PointCloudFile, decode_field_name
from .ply_header import NormalisedReader, PlyHeader, RestoringWriter


class PlyFile(PointCloudFile):
    """An ASCII or binary PLY file. Predictions are added as vertex properties."""

    output_suffixes = (".ply",)

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.header = PlyHeader(path)
        self.ply, self.vertex = self.header.ply, self.header.ply["vertex"]
        self.properties = {
            decode_field_name(unquote_to_bytes(item.name)): item for item in self.vertex.properties if _is_scalar(item)
        }

    def load_points(self) -> None:
        if self.ply.text:
            self.records = self._read_ascii_vertices()
        else:
            self.ply = self._read_binary_elements()
            self.records = self.ply["vertex"].data

    @classmethod
    def read_point_count(cls, path: Path) -> int:
        return PlyHeader(path).ply["vertex"].count

    @property
    def field_names(self) -> Sequence[str]:
        return list(self.properties)

    def read_field(self, name: str) -> np.ndarray:
        values = np.asarray(self.records[self.properties[name].name])
        with np.errstate(invalid="ignore", over="ignore"):
            typed_values = values.astype(self.properties[name].dtype(self.ply.byte_order), copy=False)
        # ASCII values stay float64 if the declared type would round them, as `float` does map coordinates.
        return typed_values if typed_values is values or np.array_equal(typed_values, values) else values

    def write_predictions(
        self, path: Path, prediction: np.ndarray, confidence: np.ndarray, overwrite_classification: bool
    ) -> Sequence[str]:
        self._check_input_is_unchanged()
        fields = self._create_prediction_fields(prediction, confidence)
        added_properties = [PlyProperty(name, values.dtype.name) for name, values in fields.items()]
        properties = [*self.vertex.properties, *added_properties]
        vertex = PlyElement("vertex", properties, self.vertex.count, self.vertex.comments)
        elements = [vertex if element.name == "vertex" else element for element in self.ply]
        # plyfile 1.1 writes the scalars of an element that also has lists in native order, whatever it declares.
        has_mixed_element = any(len(set(map(_is_scalar, element.properties))) > 1 for element in elements)
        byte_order = "=" if has_mixed_element else self.ply.byte_order
        ply = PlyData(elements, self.ply.text, byte_order, self.ply.comments, self.ply.obj_info)
        with RestoringWriter(path) as output:
            if ply.text:  # plyfile would round the values to their declared types
                output.write(f"{ply.header}\n".encode())
                output.writelines(f"{row}\n".encode("latin-1") for row in self._extend_ascii_rows(fields))
            else:
                columns = [*(self.records[item.name] for item in self.vertex.properties), *fields.values()]
                vertex.data = np.rec.fromarrays(columns, vertex.dtype(ply.byte_order))
                ply.write(output)
        return list(fields)

    def _read_binary_elements(self) -> PlyData:
        """A line ending after the header is a blank line or is data. Only the size of the file distinguishes them."""
        with NormalisedReader(self.path, self.ply, self.header.size) as file:
            prefix, newline = file.peek()[:16], self.header.newline
        candidates, errors = [], []
        for blank_line_count in itertools.takewhile(lambda count: prefix.startswith(newline * count), range(16)):
            try:
                candidates.append(self._read_binary_data(self.header.size + blank_line_count * len(newline)))
            except InputError as error:
                errors.append(error)
        if not candidates:
            raise errors[0]
        if len(candidates) > 1:
            raise InputError(
                f"{self.path} has a surplus line ending, either before or after its binary data. Export it again."
            )
        return candidates[0]

    def _read_binary_data(self, data_start: int) -> PlyData:
        if (row_count := _count_rows(self.ply)) > self.path.stat().st_size:  # plyfile would allocate them
            raise InputError(f"{self.path} is truncated: it is too small for its {row_count:,} declared rows.")
        with NormalisedReader(self.path, self.ply, data_start) as file:
            try:
                ply = PlyData.read(file)
            except PlyParseError as error:
                raise InputError(f"{self.path} is truncated: {unquote(str(error))}.") from error
            if surplus := file.read().strip(b"\r\n"):
                raise InputError(
                    f"{self.path} has undeclared data: {len(surplus):,} bytes follow the rows that its header "
                    "declares. Correct its element counts and property types."
                )
        return ply

    def _read_ascii_rows(self) -> Iterator[str]:
        with self.path.open("rb") as file:
            file.seek(self.header.size)
            with io.TextIOWrapper(file, "latin-1") as lines:
                # Programs that are built with MSVC print some NaNs as -nan(ind), which Python does not parse.
                yield from (row.replace("nan(ind)", "nan") for row in map(str.strip, lines) if row)

    def _get_first_vertex_row_index(self) -> int:
        return _count_rows(self.ply.elements[: self.ply.elements.index(self.vertex)])

    def _read_ascii_vertices(self) -> np.ndarray:
        """Return [N] records whose scalars are float64, which also accepts 2.0 in an integer column."""
        declared_count, row_count = _count_rows(self.ply), sum(1 for _ in self._read_ascii_rows())
        if row_count != declared_count:
            raise InputError(
                f"{self.path} {'is truncated' if row_count < declared_count else 'has undeclared rows'}: "
                f"its header declares {declared_count:,} rows, but it contains {row_count:,}."
            )
        start = self._get_first_vertex_row_index()
        rows = itertools.islice(self._read_ascii_rows(), start, start + self.vertex.count)
        properties = [PlyProperty(item.name, "f8") if _is_scalar(item) else item for item in self.vertex.properties]
        vertex = PlyElement("vertex", properties, self.vertex.count)
        try:
            if all(map(_is_scalar, properties)):
                return np.loadtxt(rows, vertex.dtype(), comments=None, ndmin=1)
            return PlyData.read(io.StringIO("\n".join([PlyData([vertex], text=True).header, *rows])))["vertex"].data
        except (PlyParseError, ValueError, OverflowError) as error:
            reason = unquote(str(error)).partition("; use `usecols`")[0].rstrip(".")
            raise InputError(f"{self.path} has an invalid vertex row: {reason}.") from error

    def _extend_ascii_rows(self, fields: dict[str, np.ndarray]) -> Iterator[str]:
        """Yield the rows of all elements, with the [N] `fields` appended to those of the vertices."""
        rows, scalars = self._read_ascii_rows(), itertools.takewhile(_is_scalar, self.vertex.properties)
        integer_indices = [index for index, item in enumerate(scalars) if np.dtype(item.dtype()).kind != "f"]
        yield from itertools.islice(rows, self._get_first_vertex_row_index())
        for row, *added_values in zip(itertools.islice(rows, self.vertex.count), *fields.values(), strict=True):
            words = row.split()
            for index in integer_indices:
                if not words[index].isdigit():  # strict readers reject 2.0 in an integer column
                    words[index] = f"{float(words[index]):.17g}"
            yield " ".join([*words, *map(str, added_values)])
        yield from rows


def _is_scalar(item: PlyProperty) -> bool:
    return not isinstance(item, PlyListProperty)


def _count_rows(elements: Sequence[PlyElement]) -> int:
    return sum(element.count for element in elements if element.properties)
