"""Checks and corrections around lazrs, laspy's LAZ backend."""

import io
from pathlib import Path
from typing import BinaryIO

import laspy
import lazrs
import numpy as np
from laspy.vlrs.known import LasZipVlr

from ...utils.errors import InputError

LASZIP_ID = ("laszip encoded", [22204])
POINTWISE_COMPRESSOR = b"\x01\x00"  # the first field of the LASzip record, from versions that had no chunks
CHUNK_SIZE_FIELD = slice(12, 16)  # in the LASzip record
ITEMS_OFFSET, WAVEPACKET13_ITEM = 34, 9  # the LASzip record ends with a uint16 type, size and version for each item


def configure_reader(reader: laspy.LasReader, file: BinaryIO, laszip_record: bytearray, path: Path) -> None:
    """Prepare `reader` to decompress `file`, after checking that it has the points that its header declares."""
    header, vlr = reader.header, lazrs.LazVlr(bytes(laszip_record))
    if vlr.item_size() != header.point_format.size:
        raise InputError(f"{path} is corrupt: its header and its LASzip record declare different point sizes.")
    is_pointwise = laszip_record.startswith(POINTWISE_COMPRESSOR)
    counts = [header.point_count] if is_pointwise else _read_chunk_point_counts(file, header, vlr, path)
    # With a fixed chunk size, the table does not record the number of points in the last chunk.
    min_count = sum(counts) if vlr.uses_variable_size_chunks() else sum(counts[:-1]) + 1
    if not min_count <= header.point_count <= sum(counts):
        raise InputError(
            f"The header of {path} declares {header.point_count:,} points, but its LAZ chunks contain {min_count:,} "
            f"to {sum(counts):,}. Repair the header, or export it again."
        )
    # lazrs allocates the declared chunk size, and panics if a pointwise file declares none.
    if is_pointwise or not vlr.uses_variable_size_chunks():
        laszip_record[CHUNK_SIZE_FIELD] = min(counts[0], header.point_count).to_bytes(4, "little")
    header.vlrs.append(LasZipVlr(bytes(laszip_record)))
    reader.laz_backend = laspy.LazBackend.Lazrs if is_pointwise else laspy.LazBackend.LazrsParallel
    file.seek(header.offset_to_point_data)


def correct_wave_packet_version(header: laspy.LasHeader) -> None:
    """lazrs declares version 2 of the item of point formats 4 and 5, which LASzip rejects. Only version 1 exists."""
    for vlr in header.vlrs.get("LasZipVlr"):
        vlr.record_data = bytearray(vlr.record_data)
        items = np.frombuffer(vlr.record_data, "<u2", offset=ITEMS_OFFSET).reshape(-1, 3)
        items[items[:, 0] == WAVEPACKET13_ITEM, 2] = 1


def _read_chunk_point_counts(file: BinaryIO, header: laspy.LasHeader, vlr: lazrs.LazVlr, path: Path) -> list[int]:
    """lazrs allocates from the sizes in the chunk table and aborts the process if that fails, so check them first."""

    def read_integer(offset: int, size: int) -> int:
        file.seek(offset)
        return int.from_bytes(file.read(size), "little")

    points_start = header.offset_to_point_data
    file_size, table_start = file.seek(0, io.SEEK_END), read_integer(points_start, 8)
    if table_start == 2**64 - 1:  # the writer could not seek, and appended the offset
        table_start = read_integer(file_size - 8, 8)
    if not points_start < table_start <= file_size - 8:
        raise InputError(f"{path} is truncated, or its writer was interrupted: it has no LAZ chunk table.")
    if read_integer(table_start + 4, 4) < table_start:  # the number of chunks
        file.seek(points_start)
        chunks = lazrs.read_chunk_table(file, vlr)
        if sum(byte_count for _, byte_count in chunks) < table_start:
            return [point_count for point_count, byte_count in chunks if byte_count >= vlr.item_size()]
    raise InputError(f"{path} is corrupt: its LAZ chunk table does not match its points.")
