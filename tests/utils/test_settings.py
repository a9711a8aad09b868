"""NumPy values give the same results as the equal Python values, in every public class and function."""

import dataclasses

import numpy as np
import pytest
import torch
from support import data

from retrofpn_plugin import KPFCNN, HierarchicalSupervisionLoss, InputError, RetroFPN, RetroSegmentor, UFONet
from retrofpn_plugin.kpconv import FAMILY
from retrofpn_plugin.ops import farthest_point_sample, knn, neighbour_attention
from retrofpn_plugin.pyramid import Tap
from retrofpn_plugin.utils.settings import convert_to_builtin


def convert_to_numpy(value):
    """Return a NumPy scalar or array. Non-negative integers become uint8, which overflows in most products."""
    array = np.asarray(value)
    return (array.astype(np.uint8) if array.dtype.kind == "i" and array.min() >= 0 else array)[()]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.int32(3), 3),
        (np.float32(0.5), 0.5),
        (np.True_, True),
        (np.array(7), 7),
        (np.arange(3)[::-1], (2, 1, 0)),
        ([np.int64(1), 2], [1, 2]),
        ((np.float64(0.25), None), (0.25, None)),
        ("text", "text"),
    ],
)
def test_conversion_returns_builtin_types(value, expected):
    assert repr(convert_to_builtin(value)) == repr(expected)


def run_ufonet(convert):
    options = dict(num_classes=3, in_channels=4, heads=4, head_channels=32, neighbours=4, centres=(16, 8))
    options |= dict(radii=(0.5, 1.0), bfloat16=False)
    return UFONet(**{name: convert(value) for name, value in options.items()})(data.make_batch((40, 30)))


def run_segmentor(convert):
    backbone = KPFCNN(*map(convert, (4, 5, 0.125, 64, (1, 1, 1), 6, 1)))
    retro = dict(channels=8, heads=2, subsample=(1, 2, 1), norm_classifier=True, gate=False)
    retro = {name: convert(value) for name, value in retro.items()}
    family = dataclasses.replace(FAMILY, head=dict(neighbours=convert((4, 3))))
    loss = HierarchicalSupervisionLoss(level_weights=convert((2.0, 1.0, 0.5)), ignore_index=convert(-1))
    return RetroSegmentor(backbone, family, convert(5), retro, loss, convert(False))(data.make_batch((40, 30)))


def run_operators(convert):
    coord, feat, batch = torch.rand(30, 3), torch.randn(30, 256), torch.arange(30) % 2
    index, _ = knn(coord, batch, coord, batch, convert(4), check=convert(True))
    attention = neighbour_attention(feat, feat, feat, coord, coord, index, convert(2))
    return index, attention, farthest_point_sample(coord, batch, convert((5, 3)))


@pytest.mark.parametrize("compute_outputs", [run_ufonet, run_segmentor, run_operators])
def test_numpy_settings_give_the_same_outputs(compute_outputs):
    outputs = []
    for convert in (convert_to_numpy, lambda value: value):
        torch.manual_seed(0)
        outputs.append(compute_outputs(convert))
    torch.testing.assert_close(*outputs, rtol=0, atol=0)


def test_stored_settings_are_builtin_types():
    assert repr(RetroFPN(np.array([8, 16]), np.int64(3)).in_channels) == "(8, 16)"
    assert repr(Tap("up", np.uint8(16), np.uint8(128))) == repr(Tap("up", 16, 128))


@pytest.mark.parametrize(
    ("build_model", "message"),
    [
        (lambda: RetroFPN((8, 8), np.float64(2.5)), "num_classes accepts only positive integers; got 2.5"),
        (lambda: UFONet(centres=np.array([16.5, 8])), r"centres\[0\]=16.5 must be an integer"),
        (lambda: UFONet(radii=np.array([0.2, np.nan])), r"radii=\(0.2, nan\) must be two positive numbers"),
        (lambda: KPFCNN(4, np.int64(0), 0.1), "num_classes=0 must be an integer of at least 1"),
    ],
)
def test_invalid_numpy_setting_is_rejected(build_model, message):
    with pytest.raises(InputError, match=message):
        build_model()
