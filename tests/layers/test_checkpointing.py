import copy

import pytest
import torch

from retrofpn_plugin.layers import checkpointing
from retrofpn_plugin.layers.normalisation import count_batch
from retrofpn_plugin.retro.transformer import Classifier


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize(("min_rows", "expected_call_count"), [(90, 3), (91, 1)])
def test_running_statistics_are_updated_once(monkeypatch, min_rows, expected_call_count, momentum):
    monkeypatch.setattr(checkpointing, "MIN_CHECKPOINT_ROWS", min_rows)
    module, x, calls = Classifier(3, 2, use_norm=True), torch.randn(90, 3), []
    module.norm.momentum = momentum
    reference = copy.deepcopy(module)
    module.register_forward_pre_hook(lambda _, inputs: calls.append(inputs))
    count_batch([module.norm])
    for output in (checkpointing.run_with_checkpointing(module, x), reference.linear(reference.norm(x).relu())):
        output.square().sum().backward(retain_graph=True)
        output.square().sum().backward()
    assert (len(calls), module.norm.momentum) == (expected_call_count, momentum)
    torch.testing.assert_close(module.state_dict(), reference.state_dict())
    torch.testing.assert_close(module.norm.weight.grad, reference.norm.weight.grad)
