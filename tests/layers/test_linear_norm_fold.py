import copy

import torch
from torch import nn
from torch.nn import functional as F

from retrofpn_plugin.layers.linear_norm_fold import fold_linear_norms
from retrofpn_plugin.layers.normalisation import count_batch


def test_folded_layers_with_different_settings_match_torch(device):
    settings = [dict(), dict(momentum=None), dict(), dict(eps=0.5), dict()]
    folded = nn.ModuleList(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, **options)) for options in settings)
    linears, norms = zip(*folded.to(device), strict=True)
    for norm in norms:
        nn.init.normal_(norm.weight)
    reference = copy.deepcopy(folded).double()
    for training in (True, True, False):
        for layers in (folded, reference):
            layers.train(training)[4].eval()
        x = F.pad(torch.randn(5, 30, 3, dtype=torch.float64, device=device) * 5 + 2, (0, 1), value=1)
        count_batch(norms)
        affine = fold_linear_norms(linears, norms, lambda indices, x=x: (x.mT @ x)[indices])
        actual = x @ torch.stack(affine).double().mT
        expected = torch.stack([layers(rows[:, :3]) for layers, rows in zip(reference, x, strict=True)])
        results = (
            (output, torch.autograd.grad(output.sin().sum(), [*layers.parameters()]), layers.state_dict())
            for output, layers in ((actual, folded), (expected, reference))
        )
        torch.testing.assert_close(*results, check_dtype=False, rtol=1e-4, atol=1e-4)
