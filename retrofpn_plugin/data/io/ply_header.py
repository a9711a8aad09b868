"""Adapters that give plyfile, which accepts only regular ASCII headers, a normalised and percent-encoded header."""

import io
import re
from pathlib import Path
from urllib.parse import quote_from_bytes, unquote, unquote_to_bytes

from plyfile import PlyData, PlyHeaderParseError

from ...utils.errors import InputError

MAX_HEADER_SIZE = 2**22
UNESCAPED_CHARACTERS = " \t+"  # besides letters, digits and _.-~
FIRST_LINE = re.compile(rb"(?:\xef\xbb\xbf)?[ \t]*ply[ \t]*(\r\n?|\n)", re.IGNORECASE)


class PlyHeader:
    """The header of a PLY file.

    Attributes:
        ply: The elements and comments, with percent-encoded text and without data.
        size: The number of bytes of the header in the file.
        newline: The line ending of its first line.
    """

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            content = file.read(MAX_HEADER_SIZE)
        if not (first_line := FIRST_LINE.match(content)):
            raise InputError(f"{path} is not a PLY file: its first line is not 'ply' in ASCII or UTF-8.")
        self.newline = first_line[1]
        if not (last_line := re.search(rb"[\r\n][ \t]*end_header[ \t]*(%b|\r?\n)" % self.newline, content)):
            raise InputError(f"{path} has no end_header line in its first {len(content):,} bytes.")
        self.size = last_line.end()
        stripped_lines = filter(None, map(bytes.strip, content[first_line.end() : self.size].splitlines()))
        lines = ["ply", *(quote_from_bytes(line, UNESCAPED_CHARACTERS) for line in stripped_lines)]
        lines.sort(key=lambda line: not line.startswith(("ply", "obj_info")))  # plyfile rejects a later obj_info
        try:
            # plyfile has no public function that reads only the header.
            self.ply = PlyData._parse_header(io.StringIO("\n".join(lines) + "\n"))
        except PlyHeaderParseError as error:
            line = unquote(lines[error.line - 1])[:80]
            raise InputError(
                f"The header of {path} has an invalid line, {line!r}: {unquote(error.message)}."
            ) from error
        except ValueError as error:
            raise InputError(f"The header of {path} is invalid: {error}.") from error
        if "vertex" not in self.ply or self.ply["vertex"].count < 1 or not self.ply["vertex"].properties:
            raise InputError(f"{path} has no points: its vertex element is absent or empty.")
        if negative_counts := [element.count for element in self.ply if element.count < 0]:
            raise InputError(f"The header of {path} declares an element with {negative_counts[0]} rows.")


class NormalisedReader(io.BufferedReader):
    """A file that `read` presents as the header of `ply`, followed by the bytes of `path` from `data_start`."""

    def __init__(self, path: Path, ply: PlyData, data_start: int) -> None:
        super().__init__(io.FileIO(path))
        self.seek(data_start)
        self._header = io.BytesIO(f"{ply.header}\n".encode())

    def read(self, size: int | None = -1) -> bytes:
        return self._header.read(size) or super().read(size)


class RestoringWriter(io.BufferedWriter):
    """A new file that decodes the percent-encoding of the header, which is the first non-empty write."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "w"))
        self._has_header = False

    def write(self, data: bytes) -> int:  # type: ignore[override]
        if not self._has_header:
            data, self._has_header = unquote_to_bytes(data), bool(data)
        return super().write(data)
