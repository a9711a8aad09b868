"""The Extra Bytes fields of a LAS file. laspy's own decoding ignores `no_data` and all records but the first."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import laspy
import numpy as np
from laspy.extradims import get_id_for_extra_dim_type
from laspy.vlrs.known import ExtraBytesStruct, ExtraBytesVlr

from ...utils.errors import InputError
from .base import decode_field_name, make_unique_name

EXTRA_BYTES_ID = ("LASF_Spec", [4])
DESCRIPTION = b"by retrofpn"
UNTYPED = 0  # the data_type of plain bytes, whose number is in `options`


class ExtraBytes:
    """The fields that follow the standard ones in each point record.

    Attributes:
        descriptors: The file's descriptors by distinct names, followed by one for each byte that they do not describe.
    """

    def __init__(self, records: Sequence[laspy.VLR], point_format: laspy.PointFormat, path: Path) -> None:
        """Parse the descriptors. A field that repeats a name is read as NAME_2.

        Args:
            records: The Extra Bytes records. Some writers create one per field.
            point_format: The file's point format. If it has no extra bytes, `records` are obsolete and are ignored.
            path: The file, for error messages.
        """
        vlr, byte_count = ExtraBytesVlr(), point_format.num_extra_bytes
        self._description = records[0].description if records else DESCRIPTION
        try:
            vlr.parse_record_data(b"".join(record.record_data for record in records if byte_count))
            described_count = sum(descriptor.dtype().itemsize for descriptor in vlr.extra_bytes_structs)
        except (ValueError, laspy.LaspyException) as error:
            raise InputError(
                f"The Extra Bytes record of {path} is corrupt: expected descriptors of {ExtraBytesStruct.size()} "
                "bytes, with data types from 0 to 30. Export it again."
            ) from error
        if described_count > byte_count:
            raise InputError(
                f"The Extra Bytes records of {path} describe {described_count} bytes per point, "
                f"but its points have {byte_count}. Export it again."
            )
        for index in range(byte_count - described_count):
            vlr.extra_bytes_structs.append(ExtraBytesStruct(b"undescribed_byte_%d" % index, (UNTYPED, 1)))
        self.descriptors: dict[str, ExtraBytesStruct] = {}
        used_names = set(point_format.standard_dimension_names)
        for descriptor in vlr.extra_bytes_structs:
            name = make_unique_name(decode_field_name(descriptor.name), used_names)
            self.descriptors[name] = descriptor
            used_names.add(name)

    def read_field(self, name: str, extra_bytes: np.ndarray) -> np.ndarray:
        """Decode one field of [N, byte_count] uint8 `extra_bytes`.

        Returns:
            [N] values, or [N, width] for an array field, with the scale and offset applied and NaN for `no_data`.
        """
        dtype = np.dtype([("", descriptor.dtype()) for descriptor in self.descriptors.values()])
        values = extra_bytes.view(dtype)[f"f{list(self.descriptors).index(name)}"][:, 0]
        descriptor = self.descriptors[name]
        if descriptor.data_type == UNTYPED:
            return values
        with np.errstate(over="ignore"):  # no_data is stored in 64 bits
            if descriptor.no_data is not None:
                values = np.where(values == descriptor.no_data, np.nan, values)
        if descriptor.scale is not None:
            values = values * descriptor.scale
        return values if descriptor.offset is None else values + descriptor.offset

    def create_record(self, added_fields: Mapping[str, np.ndarray]) -> laspy.VLR:
        """Return one record with the unchanged descriptors, and new ones with the limits of each of `added_fields`."""
        descriptors = list(self.descriptors.values())
        for name, values in added_fields.items():
            descriptors.append(ExtraBytesStruct(name.encode(), get_id_for_extra_dim_type(values.dtype), DESCRIPTION))
            descriptors[-1].grow({name: values[:, None]})  # of [N] values, laspy would use only the first
        return laspy.VLR("LASF_Spec", 4, self._description, b"".join(map(bytes, descriptors)))
