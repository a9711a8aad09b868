"""The family that lets Retro-FPN wrap `KPFCNN`."""

import operator

from ..pyramid import Family, Level, Tap, by_cluster
from .network import KPFCNN


def _build_taps(backbone: KPFCNN) -> list[Tap]:
    taps = []
    for depth, channels in enumerate(backbone.level_channels):
        module_name = f"decoder.{depth}" if depth < len(backbone.decoder) else f"encoder.{depth}"
        taps.append(Tap(module_name, channels, pooling=f"pools.{depth - 1}" if depth else None))
    return taps


def _read_level(output: Level, tap: Tap) -> Level:
    return output


FAMILY = Family(
    taps=_build_taps,
    read=_read_level,
    link=by_cluster,
    cluster=operator.itemgetter(1),
    classifier="classifier",
    losses=KPFCNN.take_losses,
)
