"""Input validation and limits that the operators share."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..utils.device import get_accumulation_dtype
from ..utils.errors import InputError
from .dispatch import is_asynchronous
from .registration import TensorList, define_custom_op

MAX_POINTS = 2**29  # KD-tree nodes, two per point, have int32 indices
MAX_SCENES = 2**16  # a scene id occupies 16 bits of the Morton key
MAX_COORD = 1e18  # squared distances stay finite in float32
MAX_NEIGHBOURS = 256


class ValueCheck(NamedTuple):
    """A validation that needs values from the device.

    Attributes:
        tensors: Small tensors on one device, in dtypes that NumPy has.
        validate: Called with all their elements as Python numbers. It raises `InputError` if they are invalid.
    """

    tensors: Sequence[Tensor]
    validate: Callable[..., None]


def run_value_checks(checks: Sequence[ValueCheck]) -> None:
    """Run `checks` in order, with one device synchronisation in total."""
    if torch.compiler.is_compiling():  # validators branch on values, which torch 2.5 fails to compile
        torch.compiler.disable(run_value_checks)(checks)
        return
    tensors = [tensor.reshape(-1) for check in checks for tensor in check.tensors]
    if tensors and is_asynchronous(tensors[0].device):
        # One transfer of the bytes, as no dtype on every device holds both coordinates and int64 exactly.
        # The new axis has the unit stride that view requires, which a contiguous tensor of one element may lack.
        byte_views = [tensor.contiguous()[:, None].view(torch.uint8).flatten() for tensor in tensors]
        data = bytes(torch.cat(byte_views).tolist())
        values, offset = [], 0
        for tensor in tensors:
            values.append(np.frombuffer(data, str(tensor.dtype).removeprefix("torch."), len(tensor), offset).tolist())
            offset += tensor.nbytes
    else:
        values = [tensor.tolist() for tensor in tensors]
    remaining_values = iter(values)
    for check in checks:
        check.validate(*(value for _ in check.tensors for value in next(remaining_values)))


def check_clouds(clouds: Mapping[str, tuple[Tensor, Tensor]]) -> list[Tensor]:
    """Validate point clouds, with one device synchronisation in total.

    Args:
        clouds: coord [N, 3] and batch [N], by the name to use in error messages.

    Returns:
        Each cloud's batch. A compiled graph validates the values only if it uses one of these tensors.

    Raises:
        InputError: A shape, dtype or device is wrong, or a size, coordinate or scene id is out of range.
    """
    check_cloud_shapes(clouds)
    batches = [batch for _, batch in clouds.values()]
    if torch.compiler.is_compiling():
        return _check_clouds_op("\n".join(clouds), [coord.detach() for coord, _ in clouds.values()], batches)
    run_value_checks([make_cloud_check(name, *cloud) for name, cloud in clouds.items() if len(cloud[0])])
    return batches


@define_custom_op("check_clouds")
def _check_clouds_op(names: str, coords: TensorList, batches: TensorList) -> TensorList:
    """Run `check_clouds` inside a graph. `names` has one line per cloud."""
    clouds = dict(zip(names.splitlines(), zip(coords, batches, strict=True), strict=True))
    return [batch.clone() for batch in check_clouds(clouds)]


@_check_clouds_op.register_fake
def _make_fake_outputs(names: str, coords: TensorList, batches: TensorList) -> TensorList:
    return [torch.empty_like(batch) for batch in batches]


def check_cloud_shapes(clouds: Mapping[str, tuple[Tensor, Tensor]]) -> None:
    """The part of `check_clouds` that reads no values."""
    device = next(iter(clouds.values()))[0].device
    for name, (coord, batch) in clouds.items():
        if coord.ndim != 2 or coord.shape[1] != 3 or not coord.is_floating_point():
            raise InputError(
                f"{name}: coordinates must be floats of shape [N, 3], not {coord.dtype} {list(coord.shape)}."
            )
        point_count = coord.shape[0]
        if batch.shape != (point_count,) or batch.is_floating_point():
            raise InputError(
                f"{name}: batch must hold one integer scene id for each of the {point_count} points, "
                f"not {batch.dtype} {list(batch.shape)}."
            )
        if coord.device != device or batch.device != device:
            raise InputError(f"{name}: tensors are on {coord.device} and {batch.device}; move all to {device}.")
        if point_count > MAX_POINTS:
            raise InputError(f"{name}: {point_count:,} points are over the limit of {MAX_POINTS:,}. Split the batch.")


def make_cloud_check(name: str, coord: Tensor, batch: Tensor) -> ValueCheck:
    """Return the part of `check_clouds` that reads the values of a non-empty cloud."""
    return ValueCheck((*prepare_coordinates(coord).aminmax(), *batch.aminmax()), partial(_check_extrema, name))


def _check_extrema(name: str, min_coord: float, max_coord: float, min_scene: int, max_scene: int) -> None:
    if not -MAX_COORD <= min_coord <= max_coord <= MAX_COORD:
        raise InputError(f"{name}: coordinates are NaN, infinite or beyond ±{MAX_COORD:g}. Remove those points.")
    if min_scene < 0 or max_scene >= MAX_SCENES:
        raise InputError(f"{name}: scene ids range from {min_scene} to {max_scene}; expected 0 to {MAX_SCENES - 1}.")


def prepare_coordinates(coord: Tensor) -> Tensor:
    """Return coord [N, 3] detached, contiguous and in at least float32, as the backends require."""
    return coord.detach().to(get_accumulation_dtype(coord.dtype)).contiguous()


def prepare_neighbour_index(query_coord: Tensor, support_coord: Tensor, index: Tensor) -> Tensor:
    """Validate index [N, K] against query_coord [N, 3] and support_coord [M, 3], and return it as int32."""
    if index.ndim != 2 or index.shape[1] == 0 or index.dtype not in (torch.int32, torch.int64):
        raise InputError(f"index must be int32 or int64 of shape [N, K], not {index.dtype} {list(index.shape)}.")
    if query_coord.shape != (len(index), 3) or support_coord.shape[1:] != (3,) or len(support_coord) == 0:
        raise InputError(
            f"query_coord must be [{len(index)}, 3] and support_coord [M, 3] with M > 0, "
            f"not {list(query_coord.shape)} and {list(support_coord.shape)}."
        )
    if query_coord.dtype != support_coord.dtype:
        raise InputError(
            f"query_coord is {query_coord.dtype} and support_coord is {support_coord.dtype}. Use one dtype."
        )
    if len(support_coord) > MAX_POINTS:
        raise InputError(
            f"{len(support_coord):,} support points are over the limit of {MAX_POINTS:,}. Split the batch."
        )
    # Clamp first, or the cast could wrap a large padding value to a valid row.
    return index if index.dtype == torch.int32 else index.clamp(-1, len(support_coord)).int()
