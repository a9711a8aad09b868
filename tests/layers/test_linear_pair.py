import torch
from torch import nn

from retrofpn_plugin.layers.linear_pair import apply_linear_pair


def test_outputs_and_gradients_match_two_linear_layers():
    layers = nn.ModuleList([nn.Linear(5, 3, bias=False), nn.Linear(5, 4)])
    x = torch.randn(7, 5, requires_grad=True)
    actual, expected = (
        (first, second, *torch.autograd.grad(first.sin().sum() + second.cos().sum(), [x, *layers.parameters()]))
        for first, second in (apply_linear_pair(x, *layers), [layer(x) for layer in layers])
    )
    torch.testing.assert_close(actual, expected)
