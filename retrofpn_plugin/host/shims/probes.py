"""One small call into each real package, which raises if the package cannot run on the device.

`python -m retrofpn_plugin.host.shims.probes NAME` runs one probe on the GPU, and exits with its error.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence

import torch

from .placeholders import PLACEHOLDERS


def probe_torch_scatter(device: str) -> None:
    from torch_scatter import segment_csr

    segment_csr(torch.ones(2, 1, device=device), torch.tensor([0, 2], device=device), reduce="max").cpu()


def probe_torch_cluster(device: str) -> None:
    from torch_cluster import knn

    knn(torch.eye(3, device=device), torch.eye(3, device=device), 1).cpu()


def probe_voxel_grid(device: str) -> None:
    from torch_geometric.nn.pool import voxel_grid

    voxel_grid(torch.eye(3, device=device), 0.5).cpu()


def probe_flash_attn(device: str) -> None:
    from flash_attn import flash_attn_varlen_qkvpacked_func

    qkv = torch.ones(2, 3, 1, 16, dtype=torch.bfloat16, device=device)
    flash_attn_varlen_qkvpacked_func(qkv, torch.tensor([0, 2], dtype=torch.int32, device=device), 2).cpu()


def probe_pointops(device: str) -> None:
    from pointops import knn_query

    index, _ = knn_query(1, torch.eye(3, device=device), torch.tensor([3], dtype=torch.int32, device=device))
    # The extension does not check its launches, so a build for another GPU returns its zero-filled output.
    if index.flatten().tolist() != [0, 1, 2]:
        raise ArithmeticError(f"knn_query returned {index.flatten().tolist()}; expected [0, 1, 2]")


def probe_spconv(device: str) -> None:
    import spconv.pytorch as spconv

    if device == "cpu":  # there we replace its arithmetic
        return
    indices = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1]], dtype=torch.int32, device=device)
    x = spconv.SparseConvTensor(torch.ones(2, 32, device=device), indices, [2, 2, 2], 1)
    # Some builds run in float32 and terminate the process in float16.
    with torch.autocast(device):
        output = spconv.SubMConv3d(32, 32, 3).to(device)(x).features
    output.float().sum().backward()
    torch.cuda.synchronize()


def probe_spconv_triton(device: str) -> None:
    import spconv_triton.pytorch  # noqa: F401
    import triton

    # Loading the driver compiles a C module, and fails without a C compiler or Python's headers.
    triton.runtime.driver.active.get_current_device  # noqa: B018


def probe_import(module: str, names: Sequence[str], device: str) -> None:
    imported = importlib.import_module(module)
    for name in names:
        getattr(imported, name)  # transformers imports lazily


PROBES: dict[str, Callable[[str], None]] = {
    "torch_scatter": probe_torch_scatter,
    "torch_cluster": probe_torch_cluster,
    "voxel_grid": probe_voxel_grid,
    "flash_attn": probe_flash_attn,
    "pointops": probe_pointops,
    "spconv": probe_spconv,
    "spconv_triton": probe_spconv_triton,
    "torchscript": functools.partial(probe_import, "torch.jit", ["script"]),
    "torch_geometric": functools.partial(probe_import, "torch_geometric.nn", ()),
    **{name: functools.partial(probe_import, name, entry.imported_names) for name, entry in PLACEHOLDERS.items()},
}


def run_probe(name: str, device: str) -> str | None:
    """Return the first line of the probe's error, or None if it passes."""
    try:
        PROBES[name](device)
    except Exception as error:  # a binary built for another torch can raise anything
        return describe_error(error)
    return None


def describe_error(error: Exception) -> str:
    """Return the type of `error` and the first line of its message."""
    return f"{type(error).__name__}: {error}".splitlines()[0]


if __name__ == "__main__":
    sys.exit(run_probe(sys.argv[1], "cuda"))
