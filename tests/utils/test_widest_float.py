"""The networks on a device without float64, such as Apple's MPS."""

import copy
import sys

import pytest
import torch
from support import data
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from retrofpn_plugin import UFONet
from retrofpn_plugin.ops import plain_path
from retrofpn_plugin.utils.device import get_widest_float_dtype


class Float64Rejection(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **(kwargs or {}))
        assert torch.float64 not in [getattr(leaf, "dtype", None) for leaf in tree_leaves(output)], operator
        return output


@pytest.mark.parametrize(
    "build_network",
    [lambda: UFONet(5, 4, centres=(24, 12), neighbours=6), lambda: data.make_tiny_kpfcnn(deformable_levels=1)],
    ids=["UFONet", "KPFCNN"],
)
def test_training_and_inference_need_no_float64(monkeypatch, build_network):
    network, batch = build_network(), data.make_batch((60, 50, 40, 30))
    reference = copy.deepcopy(network)

    def compute_logits(model):
        model(batch).square().mean().backward()
        with torch.no_grad():
            return model.eval()(batch)

    torch.manual_seed(0)
    expected = compute_logits(reference)
    for name, module in list(sys.modules.items()):
        if name.startswith("retrofpn_plugin.") and "get_widest_float_dtype" in vars(module):
            monkeypatch.setattr(module, "get_widest_float_dtype", lambda _: get_widest_float_dtype(torch.device("mps")))
    torch.manual_seed(0)
    with plain_path(), Float64Rejection():
        actual = compute_logits(network)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
