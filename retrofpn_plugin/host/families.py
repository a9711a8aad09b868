"""The families of the Pointcept backbones that Retro-FPN supports, with the authors' head defaults."""

import dataclasses
import math
import operator
from typing import Any

from .. import kpconv
from ..pyramid import (
    Family,
    Level,
    Tap,
    by_cluster,
    by_sample,
    by_voxel,
    read_list,
    read_point,
    read_sparse,
    register_family,
)


def _build_sparse_unet_taps(level_channels: list[int]) -> list[Tap]:
    coarsest_depth = len(level_channels) - 1
    return [
        Tap(f"dec.{depth}" if depth < coarsest_depth else f"enc.{depth - 1}", channels, stride=2**depth)
        for depth, channels in enumerate(level_channels)
    ]


def _build_spunet_taps(backbone: Any) -> list[Tap]:
    if backbone.dec is None:
        return []
    return _build_sparse_unet_taps(list(backbone.channels[::-1][: backbone.num_stages + 1]))


def _build_oacnns_taps(backbone: Any) -> list[Tap]:
    level_channels = [stage.up[0].out_channels for stage in backbone.dec]
    level_channels.append(backbone.dec[-1].up[0].in_channels)
    return _build_sparse_unet_taps(level_channels)


def _build_ptv1_taps(backbone: Any) -> list[Tap]:
    # Tap each stage's last block: the backbone calls slices of a stage, so a hook on the stage would not run.
    stages = [(f"dec{number}", backbone.get_submodule(f"dec{number}")) for number in range(1, 6)]
    return [Tap(f"{name}.{len(stage) - 1}", stage[-1].linear3.out_features) for name, stage in stages]


def _build_ptv2_taps(backbone: Any) -> list[Tap]:
    stages = [(f"dec_stages.{depth}", stage.up.out_channels) for depth, stage in enumerate(backbone.dec_stages)]
    stages.append((f"enc_stages.{backbone.num_stages - 1}.blocks", backbone.enc_stages[-1].down.out_channels))
    return [
        Tap(name, channels, pooling=f"enc_stages.{depth - 1}.down" if depth else None)
        for depth, (name, channels) in enumerate(stages)
    ]


def _build_ptv3_taps(backbone: Any) -> list[Tap]:
    if backbone.enc_mode:
        return []
    pools = [backbone.enc[depth].down for depth in range(1, backbone.num_stages)]
    stages = [(f"dec.dec{depth}", backbone.dec[-1 - depth].up.proj[0].out_features) for depth in range(len(pools))]
    stages.append((f"enc.enc{len(pools)}", pools[-1].out_channels))
    strides = [math.prod(pool.stride for pool in pools[:depth]) for depth in range(backbone.num_stages)]
    return [
        Tap(name, channels, strides[depth], pooling=f"enc.enc{depth}.down" if depth else None)
        for depth, (name, channels) in enumerate(stages)
    ]


def _read_pdnorm_stage(output: Any, tap: Tap) -> Level:
    sparse_tensor, _condition, _context = output
    return read_sparse(sparse_tensor, tap)


# A model references its family, so a lambda here would prevent pickling it.
SPUNET = Family(_build_spunet_taps, read_sparse, by_voxel, classifier="final")
SPUNET_PDNORM = dataclasses.replace(SPUNET, read=_read_pdnorm_stage)
OACNNS = dataclasses.replace(SPUNET, taps=_build_oacnns_taps)
PTV1 = Family(
    _build_ptv1_taps, read_list, by_sample, classifier="cls", head=dict(heads=1, neighbours=16, norm_classifier=True)
)
PTV2 = Family(
    _build_ptv2_taps,
    read_list,
    by_cluster,
    cluster=operator.itemgetter(1),
    classifier="seg_head",
    head=dict(channels=48, neighbours=(12, 12, 16, 16, 12), subsample=(1, 4, 1, 1, 1)),
)
PTV3 = Family(_build_ptv3_taps, read_point, by_cluster, cluster=operator.attrgetter("pooling_inverse"))

register_family(SPUNET, "SpUNet-v1m1", "SpUNet-v1m2")
register_family(SPUNET_PDNORM, "SpUNet-v1m3")
register_family(OACNNS, "OACNNs")
register_family(PTV1, "PointTransformer-Seg26", "PointTransformer-Seg38", "PointTransformer-Seg50")
register_family(PTV2, "PT-v2m1", "PT-v2m2")
register_family(PTV3, "PT-v3m1", "PT-v3m2")
register_family(kpconv.FAMILY, "KPFCNN")
