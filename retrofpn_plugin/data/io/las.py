"""LAS and LAZ files, read and written with laspy."""

import copy
import io
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import laspy
import numpy as np
from laspy.header import Version
from laspy.point.dims import VERSION_TO_POINT_FMT
from lazrs import LazrsError

from ...utils.errors import InputError
from . import laz
from .base import PointCloudFile
from .las_crs import read_las_units
from .las_extra_bytes import EXTRA_BYTES_ID, ExtraBytes
from .las_records import ENCODING_ERRORS, VLR_COUNT_FIELD, LasRecords, RecordHidingReader
from .units import Units

BATCH_POINTS = 1_000_000  # the number of output records that are in memory at once
NOISE_CODES = (7, 18)  # ASPRS low noise and high noise
# What a VLR and a point record can hold, less the space for prediction and confidence.
MAX_EXTRA_FIELDS, MAX_POINT_SIZE = 0xFFFF // 192 - 2, 0xFFFF - 8
COPC_SUFFIX = ".copc.laz"  # by which PDAL and QGIS select their COPC readers
LEGACY_POINT_COUNT_FIELD = slice(107, 111)
# The header ranges in which laspy would change version 1.0, an absent date, the legacy counts and the bounds.
COPIED_HEADER_FIELDS = (slice(0, 94), slice(107, 227))


class LasFile(PointCloudFile):
    """A LAS or LAZ file. Predictions are added as Extra Bytes fields."""

    output_suffixes = (".las", ".laz")
    classification_field = "classification"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with RecordHidingReader(io.FileIO(path)) as file:
            reader, self.header_bytes = _open_reader(file, path)
        self.header = reader.header
        self.records = LasRecords(self.header, int.from_bytes(self.header_bytes[VLR_COUNT_FIELD], "little"), path)
        self.extra_bytes = ExtraBytes(self.records.all.get_by_id(*EXTRA_BYTES_ID), self.header.point_format, path)
        if self.header.point_count == 0:
            raise InputError(f"{path} has no points.")

    def load_points(self) -> None:
        self.points = self._read_points()

    @classmethod
    def read_point_count(cls, path: Path) -> int:
        with RecordHidingReader(io.FileIO(path)) as file:
            return _open_reader(file, path)[0].header.point_count

    @classmethod
    def get_output_name(cls, input_path: Path) -> str:
        return _remove_copc_suffix(input_path.name)

    @property
    def noise(self) -> np.ndarray:
        return self.read_field("withheld").astype(bool) | np.isin(self.read_field("classification"), NOISE_CODES)

    @property
    def field_names(self) -> Sequence[str]:
        return [*self.header.point_format.standard_dimension_names, *self.extra_bytes.descriptors]

    def read_field(self, name: str) -> np.ndarray:
        if name in self.extra_bytes.descriptors:
            extra_bytes = _view_as_bytes(self.points.array)[:, self.header.point_format.num_standard_bytes :]
            return self.extra_bytes.read_field(name, extra_bytes)
        return np.asarray(self.points[name])

    def read_raw_coordinates(self) -> np.ndarray:
        for axis, scale in zip("XYZ", self.header.scales, strict=True):
            if scale == 0 and np.ptp(self.points[axis]):
                raise InputError(f"The header of {self.path} is corrupt: its {axis} scale factor is 0.")
        # The fields X, Y and Z are the stored integers; x, y and z have the scale and offset applied.
        return np.column_stack([np.asarray(self.points[axis]) for axis in "xyz"])

    def read_units(self, coord: np.ndarray) -> Units | None:
        return read_las_units(self.header, self.records.all, coord, self.path)

    def check_class_codes(self, class_codes: Sequence[int]) -> None:
        max_code = self.header.point_format.dimension_by_name("classification").max
        if not 0 <= min(class_codes) <= max(class_codes) <= max_code:
            raise InputError(
                f"The classification field of {self.path} stores 0 to {max_code}, but the run's class codes range from "
                f"{min(class_codes)} to {max(class_codes)}. Omit --classification, and read the field `prediction`."
            )

    def check_output_format(self, path: Path) -> None:
        field_count, point_format = len(self.extra_bytes.descriptors), self.header.point_format
        if field_count > MAX_EXTRA_FIELDS or point_format.size > MAX_POINT_SIZE:
            raise InputError(
                f"{self.path} has {field_count} Extra Bytes fields and {point_format.size} bytes per point. To add "
                f"predictions, the limits are {MAX_EXTRA_FIELDS} fields and {MAX_POINT_SIZE} bytes. Remove some fields."
            )
        if point_format.id not in VERSION_TO_POINT_FMT.get(str(self._get_output_version()), ()):
            raise InputError(
                f"{self.path} has point format {point_format.id}, which its LAS version, {self.header.version}, "
                "does not define. Export it as LAS 1.4."
            )
        if (name := _remove_copc_suffix(path.name)) != path.name:
            raise InputError(f"The output has no COPC index, which its name implies. Pass -o {path.with_name(name)}.")
        # lazrs 0.8 encodes the waveform fields incorrectly after a change of channel. It decodes them correctly.
        if _is_laz_path(path) and point_format.id in (9, 10) and np.ptp(self._read_points()["scanner_channel"]):
            raise InputError(
                f"{self.path} has point format {point_format.id} with several scanner channels, whose waveform "
                f"fields the LAZ compressor corrupts. Write it uncompressed, with -o {path.with_suffix('.las')}."
            )

    def write_predictions(
        self, path: Path, prediction: np.ndarray, confidence: np.ndarray, overwrite_classification: bool
    ) -> Sequence[str]:
        self._check_input_is_unchanged()
        self.check_output_format(path)
        fields = self._create_prediction_fields(prediction, confidence)
        header = self._create_output_header(fields)
        if overwrite_classification:
            fields["classification"] = prediction
        with path.open("wb") as output:
            header = self._write_points(output, header, fields, _is_laz_path(path))
            self.records.write_trailer(output, header)
            self._rewrite_header(output, header)
        return list(fields)

    def _read_points(self) -> laspy.ScaleAwarePointRecord:
        laszip_records = self.records.all.get_by_id(*laz.LASZIP_ID)
        if self.header.are_points_compressed and not laszip_records:
            raise InputError(f"{self.path} is corrupt: its points are compressed, but it has no LASzip record.")
        try:
            with RecordHidingReader(io.FileIO(self.path)) as file:
                reader, _ = _open_reader(file, self.path)
                if self.header.are_points_compressed:
                    laz.configure_reader(reader, file, bytearray(laszip_records[0].record_data), self.path)
                return reader.read_points(-1)
        except LazrsError as error:
            raise InputError(
                f"Cannot decompress the {self.header.point_count:,} points that {self.path} declares: {error}. "
                "The file has fewer points, or is corrupt."
            ) from error

    def _get_output_version(self) -> Version:
        """laspy cannot write LAS 1.0, whose header has the layout of 1.2. `_rewrite_header` restores the number."""
        return max(self.header.version, Version(1, 2))

    def _create_output_header(self, fields: dict[str, np.ndarray]) -> laspy.LasHeader:
        header = copy.deepcopy(self.header)
        header.version = self._get_output_version()
        for name, values in fields.items():
            header.point_format.add_extra_dimension(laspy.ExtraBytesParams(name, values.dtype))
        header.extra_vlr_bytes = self.records.serialise_vlrs(self.extra_bytes.create_record(fields))
        return header

    def _write_points(
        self, output: BinaryIO, header: laspy.LasHeader, fields: dict[str, np.ndarray], do_compress: bool
    ) -> laspy.LasHeader:
        """Write the header and the points with the [N] values of `fields`, and return the header as written."""
        try:
            with laspy.LasWriter(output, header, do_compress, closefd=False, encoding_errors=ENCODING_ERRORS) as writer:
                for start in range(0, len(self.points), BATCH_POINTS):
                    input_records = self.points.array[start : start + BATCH_POINTS]
                    points = laspy.PackedPointRecord.zeros(len(input_records), header.point_format)
                    _view_as_bytes(points.array)[:, : input_records.itemsize] = _view_as_bytes(input_records)
                    for name, values in fields.items():
                        points[name] = values[start : start + BATCH_POINTS]
                    writer.write_points(points)
        except LazrsError as error:  # lazrs discards the OSError of a failed write
            raise OSError(f"{error}. Is the disk full?") from error
        return writer.header

    def _rewrite_header(self, output: BinaryIO, header: laspy.LasHeader) -> None:
        laz.correct_wave_packet_version(header)
        output.seek(0)
        header.write_to(output, ensure_same_size=True, encoding_errors=ENCODING_ERRORS)
        output.seek(VLR_COUNT_FIELD.start)
        output.write(struct.pack("<I", len(header.vlrs) + len(self.records.copied_vlrs) + 1))
        for field in COPIED_HEADER_FIELDS:
            output.seek(field.start)
            output.write(self.header_bytes[field])


def _open_reader(file: RecordHidingReader, path: Path) -> tuple[laspy.LasReader, bytes]:
    """Return a reader that has read only the header, and the original bytes at the start of the file."""
    header_bytes = file.peek()
    try:
        reader = laspy.LasReader(file, read_evlrs=False)
    except laspy.errors.PointFormatNotSupported as error:
        raise InputError(f"{path} has point format {error}; expected 0 to 10.") from error
    except (laspy.LaspyException, struct.error, ValueError, OverflowError) as error:
        raise InputError(f"{path} is not a LAS or LAZ file with a valid header: {error}.") from error
    header = reader.header
    if header.offset_to_point_data > path.stat().st_size:
        raise InputError(
            f"{path} is truncated, or its header is corrupt: its offset to the points, "
            f"{header.offset_to_point_data:,}, is past its end."
        )
    header.point_count = header.point_count or int.from_bytes(header_bytes[LEGACY_POINT_COUNT_FIELD], "little")
    return reader, header_bytes


def _remove_copc_suffix(name: str) -> str:
    return name[: -len(COPC_SUFFIX)] + ".laz" if name.lower().endswith(COPC_SUFFIX) else name


def _is_laz_path(path: Path) -> bool:
    return path.suffix.lower() == ".laz"


def _view_as_bytes(records: np.ndarray) -> np.ndarray:
    return records.view(np.uint8).reshape(len(records), -1)
