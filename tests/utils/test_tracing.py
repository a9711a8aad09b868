import pytest
import torch
from support import data

from retrofpn_plugin import HierarchicalSupervisionLoss, InputError, RetroFPN, RetroSegmentor
from retrofpn_plugin.kpconv import FAMILY
from retrofpn_plugin.ops import farthest_point_sample, knn, neighbour_attention

pytestmark = [
    pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace.*deprecated"),
]
BATCH, INDEX = torch.zeros(20, dtype=torch.long), torch.zeros(20, 2, dtype=torch.long)


def make_input_dict(coord):
    return dict(coord=coord, feat=torch.ones(20, 4), offset=torch.tensor([20]))


@pytest.mark.parametrize(
    ("name", "build_module", "call_module"),
    [
        ("knn", None, lambda _, coord: knn(coord, BATCH, coord, BATCH, 2)),
        ("farthest_point_sample", None, lambda _, coord: farthest_point_sample(coord, BATCH, [2])),
        ("neighbour_attention", None, lambda _, coord: neighbour_attention(*[coord] * 5, INDEX, 1)),
        ("RetroFPN", lambda: RetroFPN([3], 2), lambda head, coord: head([(coord, coord, BATCH)])),
        ("HierarchicalSupervisionLoss", HierarchicalSupervisionLoss, lambda loss, coord: loss([coord], [BATCH])),
        ("KPFCNN", data.make_tiny_kpfcnn, lambda network, coord: network(make_input_dict(coord))),
        (
            "RetroSegmentor",
            lambda: RetroSegmentor(data.make_tiny_kpfcnn(), FAMILY).eval(),
            lambda model, coord: model(make_input_dict(coord)),
        ),
    ],
)
def test_tracing_is_refused(name, build_module, call_module):
    module = build_module and build_module()
    with pytest.raises(InputError, match=rf"^{name} does not support torch\.jit\.trace"):
        torch.jit.trace(lambda coord: call_module(module, coord), torch.rand(20, 3))
