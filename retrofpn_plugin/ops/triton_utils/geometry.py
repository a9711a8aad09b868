"""Device functions for coordinates, distances and neighbour offsets."""

import triton
import triton.language as tl


@triton.jit
def load_xyz(coord_ptr: tl.tensor, rows: tl.tensor, mask: tl.tensor | None) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return x, y and z of `rows` of [N, 3] coordinates. They are undefined where `mask` is false."""
    x_ptr = coord_ptr + rows.to(tl.int64) * 3
    return tl.load(x_ptr, mask), tl.load(x_ptr + 1, mask), tl.load(x_ptr + 2, mask)


@triton.jit
def store_xyz(coord_ptr: tl.tensor, rows: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor, mask: tl.tensor) -> None:
    """Write x, y and z to `rows` of [N, 3] coordinates, where `mask` is true."""
    x_ptr = coord_ptr + rows.to(tl.int64) * 3
    tl.store(x_ptr, x, mask)
    tl.store(x_ptr + 1, y, mask)
    tl.store(x_ptr + 2, z, mask)


@triton.jit
def search_sorted(sorted_ptr: tl.tensor, count: int, values: tl.tensor) -> tl.tensor:
    """Return how many of `count` ascending entries are below each of `values`, as int32."""
    lower_bound = tl.zeros(values.shape, tl.int32)
    while count > 0:
        half = count - (count >> 1)
        lower_bound += tl.where(tl.load(sorted_ptr + lower_bound + half - 1) < values, half, 0)
        count -= half
    return lower_bound


@triton.jit
def compute_box_distance(box_ptr: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    """Return the squared distance to boxes stored as the minimum corner, then the negated maximum corner."""
    dx = tl.maximum(tl.maximum(tl.load(box_ptr) - x, x + tl.load(box_ptr + 3)), 0.0)
    dy = tl.maximum(tl.maximum(tl.load(box_ptr + 1) - y, y + tl.load(box_ptr + 4)), 0.0)
    dz = tl.maximum(tl.maximum(tl.load(box_ptr + 2) - z, z + tl.load(box_ptr + 5)), 0.0)
    return dx * dx + dy * dy + dz * dz


@triton.jit
def make_key(dist2: tl.tensor, tie_breaker: tl.tensor) -> tl.tensor:
    """Return an int64 that sorts by `dist2`, a float32 or its bits, then by the 31-bit `tie_breaker`."""
    return (dist2.to(tl.int32, bitcast=True).to(tl.int64) << 32) | tie_breaker.to(tl.int64)


@triton.jit
def load_pairs(
    query_coord_ptr: tl.tensor,  # [N, 3]
    support_coord_ptr: tl.tensor,  # [M, 3]
    index_ptr: tl.tensor,  # [N, k]
    query_rows: tl.tensor,  # [Q]
    query_mask: tl.tensor,  # [Q]
    slot: int,
    k: int,
    support_count: int,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return each query's neighbour in `slot`: its row [Q], its mask [Q], and (offset, 1) [Q, 4] or zeros if masked."""
    support_rows = tl.load(index_ptr + query_rows * k + slot, query_mask, other=-1).to(tl.int64)
    pair_mask = (support_rows >= 0) & (support_rows < support_count)
    axes = tl.arange(0, 4)[None, :]
    xyz_mask = pair_mask[:, None] & (axes < 3)
    support_point = tl.load(support_coord_ptr + support_rows[:, None] * 3 + axes, xyz_mask, other=0.0)
    query_point = tl.load(query_coord_ptr + query_rows[:, None] * 3 + axes, xyz_mask, other=0.0)
    return support_rows, pair_mask, tl.where(pair_mask[:, None] & (axes == 3), 1.0, support_point - query_point)
