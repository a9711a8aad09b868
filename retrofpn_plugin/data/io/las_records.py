"""The VLRs and EVLRs of a LAS file, as laspy records that keep their original bytes.

laspy parses the records that it knows and serialises them again, which changes their text and statistics. It also
shortens IDs and descriptions, and fails on non-ASCII names. So it reads and writes the header with no records declared.
"""

import io
import struct
from pathlib import Path
from typing import BinaryIO

import laspy
import numpy as np
from laspy.vlrs.vlrlist import VLRList

from ...utils.errors import InputError
from .las_extra_bytes import EXTRA_BYTES_ID
from .laz import LASZIP_ID

# The records that describe the layout or the byte offsets of the input's points.
OUTDATED_IDS = (EXTRA_BYTES_ID, LASZIP_ID, ("copc", [1]), ("copc", [1000]))
ENCODING_ERRORS = "ignore"  # laspy keeps non-ASCII text as bytes, and with this value writes them unchanged
VLR_COUNT_FIELD = slice(100, 104)  # in the LAS header
# The user ID, record ID, data size and description.
VLR_HEADER, EVLR_HEADER = struct.Struct("<2x16sHH32s"), struct.Struct("<2x16sHQ32s")


class RawVlr(laspy.VLR):
    """The record at offset `start` of `content`, which it occupies until offset `end`."""

    def __init__(self, content: memoryview, start: int, record_header: struct.Struct) -> None:
        user_id, record_id, size, description = record_header.unpack_from(content, start)
        self.start, self.end = start, start + record_header.size + size
        self.raw_bytes = content[start : self.end]
        user_id = user_id.partition(b"\0")[0].decode("latin-1")
        self.is_outdated = (user_id, [record_id]) in OUTDATED_IDS
        super().__init__(user_id, record_id, description, self.raw_bytes[record_header.size :])


class RecordHidingReader(io.BufferedReader):
    """A LAS file that declares no VLRs, so that laspy returns them unparsed in `header.extra_vlr_bytes`."""

    def read(self, size: int | None = -1) -> bytes:
        if self.tell():
            return super().read(size)
        content = bytearray(super().read(size))
        content[VLR_COUNT_FIELD] = bytes(len(content[VLR_COUNT_FIELD]))
        return bytes(content)


class LasRecords:
    """The records of a file whose `header` was read from a RecordHidingReader.

    Attributes:
        all: The VLRs, followed by the EVLRs.
        copied_vlrs: The VLRs that are valid in the output.
    """

    def __init__(self, header: laspy.LasHeader, vlr_count: int, path: Path) -> None:
        self.header, self.path = header, path
        vlrs = _split_records(memoryview(header.extra_vlr_bytes), 0, vlr_count, VLR_HEADER)
        self._padding = header.extra_vlr_bytes[vlrs[-1].end if vlrs else 0 :]  # LAS 1.0 has a signature there
        if len(vlrs) < vlr_count and len(self._padding) >= VLR_HEADER.size:  # some writers only declare too many
            raise InputError(f"{path} is corrupt: its VLR at index {len(vlrs)} extends into the points.")
        content = np.memmap(path, mode="r").data  # waveform packets can take gigabytes
        self._trailer_start = self._find_trailer_start(len(content))
        self._evlrs = _split_records(content, header.start_of_first_evlr, header.number_of_evlrs, EVLR_HEADER)
        if len(self._evlrs) < header.number_of_evlrs:
            raise InputError(f"{path} is truncated: it ends before the end of its EVLR at index {len(self._evlrs)}.")
        self.all, self.copied_vlrs = VLRList(vlrs + self._evlrs), [vlr for vlr in vlrs if not vlr.is_outdated]

    def serialise_vlrs(self, added_vlr: laspy.VLR) -> bytes:
        """Return the output's `extra_vlr_bytes`: `copied_vlrs`, `added_vlr` and the input's padding."""
        stream = io.BytesIO()
        stream.writelines(vlr.raw_bytes for vlr in self.copied_vlrs)
        VLRList([added_vlr]).write_to(stream, encoding_errors=ENCODING_ERRORS)
        return stream.getvalue() + self._padding

    def write_trailer(self, output: BinaryIO, header: laspy.LasHeader) -> None:
        """Append the EVLRs and waveform packets to `output`, and update the offsets to them in its `header`."""
        content, removed_evlrs = np.memmap(self.path, mode="r").data, [evlr for evlr in self._evlrs if evlr.is_outdated]
        shift, start = output.seek(0, io.SEEK_END) - self._trailer_start, self._trailer_start
        for evlr in removed_evlrs:
            output.write(content[start : evlr.start])
            start = evlr.end
        output.write(content[start:])

        def convert_offset(offset: int) -> int:
            return offset + shift - sum(evlr.end - evlr.start for evlr in removed_evlrs if evlr.start < offset)

        header.number_of_evlrs = len(self._evlrs) - len(removed_evlrs)
        header.start_of_first_evlr = convert_offset(self._evlrs[0].start) if header.number_of_evlrs else 0
        if self._trailer_start <= header.start_of_waveform_data_packet_record < len(content):
            header.start_of_waveform_data_packet_record = convert_offset(header.start_of_waveform_data_packet_record)

    def _find_trailer_start(self, file_size: int) -> int:
        """Return the offset of the first byte after the points, and check the number of uncompressed points."""
        header, point_size = self.header, self.header.point_format.size
        points_start, evlr_start = header.offset_to_point_data, header.start_of_first_evlr
        if header.number_of_evlrs and evlr_start <= points_start:
            raise InputError(f"The header of {self.path} is corrupt: its EVLR offset, {evlr_start}, is too small.")
        offsets = [file_size, evlr_start] if header.number_of_evlrs else [file_size]
        # A tool that drops the waveform packets can leave an offset that is inside the points.
        min_points_size = 1 if header.are_points_compressed else header.point_count * point_size
        if header.start_of_waveform_data_packet_record >= points_start + min_points_size:
            offsets.append(header.start_of_waveform_data_packet_record)
        if not header.are_points_compressed:
            stored_count, remainder = divmod(min(offsets) - points_start, point_size)
            counts = f"its header declares {header.point_count:,} points, but it contains {stored_count:,}"
            if stored_count < header.point_count:
                raise InputError(f"{self.path} is truncated: {counts}.")
            if stored_count > header.point_count and not remainder:
                raise InputError(f"{self.path} has undeclared points: {counts}. Repair the header, or export it again.")
            return points_start + min_points_size
        return min(offsets)


def _split_records(content: memoryview, start: int, max_count: int, record_header: struct.Struct) -> list[RawVlr]:
    """Return up to `max_count` consecutive records from offset `start`: those that end inside `content`."""
    records: list[RawVlr] = []
    while len(records) < max_count and start + record_header.size <= len(content):
        records.append(RawVlr(content, start, record_header))
        start = records[-1].end
    return [record for record in records if record.end <= len(content)]
