import pytest
import torch
from support.data import make_batch

from retrofpn_plugin import InputError
from retrofpn_plugin.ops.checks import ValueCheck, run_value_checks
from retrofpn_plugin.pyramid.labels import make_label_check
from retrofpn_plugin.pyramid.level import read_input


def test_values_of_every_dtype_are_transferred_exactly(device):
    tensors = [
        torch.tensor(7, dtype=torch.uint8),
        torch.tensor([2**53 + 1, 0, -3])[::2],
        torch.tensor(0.1, dtype=torch.float64),
        torch.tensor([5, 6])[::2],  # contiguous, although its stride is 2
    ]
    tensors, received = [tensor.to(device) for tensor in tensors], []
    run_value_checks([ValueCheck(group, lambda *values: received.append(values)) for group in (tensors, tensors[:1])])
    assert received == [(7, 2**53 + 1, -3, 0.1, 5), (7,)]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("coord", torch.nan, "coordinates are NaN"),
        ("offset", 0, "Scene 0 .* is empty"),
        ("segment", 9, r"Labels \[9\]"),
    ],
)
def test_one_transfer_reports_each_invalid_key(device, key, value, message):
    batch = {name: tensor.to(device) for name, tensor in make_batch().items()}
    batch[key][0] = value
    with pytest.raises(InputError, match=message):
        read_input(batch, [make_label_check(batch["segment"], 5, -1)])
