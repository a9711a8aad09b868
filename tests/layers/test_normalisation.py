import copy

import torch
from torch import nn

from retrofpn_plugin.layers.normalisation import apply_batch_norm


def test_single_row_uses_running_statistics_without_updating_them():
    norm, row = nn.BatchNorm1d(3), torch.randn(1, 3)
    norm(torch.randn(20, 3) * 4 + 1)
    reference = copy.deepcopy(norm).eval()
    torch.testing.assert_close(apply_batch_norm(norm, row), reference(row))
    torch.testing.assert_close(norm.state_dict(), reference.state_dict())
