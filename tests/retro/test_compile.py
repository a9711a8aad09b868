import copy

import pytest
import torch
import torch._dynamo
from support import data

from retrofpn_plugin import InputError, RetroFPN
from retrofpn_plugin.ops.checks import ValueCheck, run_value_checks

LEVEL_CHANNELS = (8, 12)


@torch._dynamo.config.patch(error_on_recompile=True, capture_dynamic_output_shape_ops=True)
def test_one_graph_matches_eager_for_every_point_count():
    torch.compiler.reset()
    head = RetroFPN(LEVEL_CHANNELS, 5, subsample=(1, 2), norm_classifier=True)
    eager_head = copy.deepcopy(head)
    compiled_head = torch.compile(head, backend="aot_eager", fullgraph=True, dynamic=True)
    # The counts are on both sides of the checkpointing threshold and of the neighbour count.
    for point_counts in [(90, 50, 1), (31, 9, 1), (200, 200, 1)]:
        levels = data.make_pyramid(point_counts)[:2]
        for model in (compiled_head, eager_head):
            model.zero_grad()
            torch.cat(model(levels)).square().mean().backward()
        results = ((model.state_dict(), [value.grad for value in model.parameters()]) for model in (head, eager_head))
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
    levels[1].coord[0] = torch.nan
    with pytest.raises(InputError, match=r"levels\[1\]: coordinates are NaN"):
        compiled_head(levels)


def test_validators_are_not_compiled():
    calls = []

    def record_call(*values):
        calls.append((values, torch.compiler.is_compiling()))

    torch.compile(run_value_checks, backend="eager")([ValueCheck([torch.tensor([3, 5])], record_call)])
    assert calls == [((3, 5), False)]
