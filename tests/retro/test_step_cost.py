"""What a step does on the device, counted on a CPU."""

import re

import pytest
import torch
from support import data
from support.processes import run_python
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from retrofpn_plugin import RetroFPN, RetroSegmentor
from retrofpn_plugin.kpconv import FAMILY
from retrofpn_plugin.ops import plain_path


def test_a_training_step_does_not_exceed_the_launch_limit():
    pytest.importorskip("triton")
    script = data.ROOT.parent / "shared/tools/count_launches.py"
    if not script.exists():
        pytest.skip("needs ../shared/tools/count_launches.py")
    launch_count, sync_count = re.findall(r"(\d+) launches, (\d+) synchronisations", run_python(script).stdout)[0]
    assert int(launch_count) <= 400
    assert int(sync_count) == 1


def test_evaluation_runs_only_the_finest_classifier():
    model, called_depths = RetroSegmentor(data.make_tiny_kpfcnn(), FAMILY), []
    for depth, classifier in enumerate(model.retro.classifiers):
        classifier.register_forward_hook(lambda *_, depth=depth: called_depths.append(depth))
    batch = data.make_batch()
    predictions = model.eval()(batch)["seg_logits"].argmax(1)
    assert called_depths == [0]
    assert torch.equal(predictions, model.predict_levels(batch)[0])


class DtypeRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **(kwargs or {}))
        self.dtypes |= {leaf.dtype for leaf in tree_leaves(output) if torch.is_tensor(leaf)}
        return output


def test_the_head_needs_no_float64_on_a_device_without_it(monkeypatch):
    head, levels = RetroFPN((8, 12, 16), 5), data.make_pyramid()
    expected = head(levels)
    for module in ("layers.linear_norm_fold", "ops.moments.reference"):
        monkeypatch.setattr(f"retrofpn_plugin.{module}.get_widest_float_dtype", lambda _: torch.float32)
    with plain_path(), DtypeRecorder() as recorder:
        actual = head(levels)
        torch.cat(actual).sum().backward()
        head.eval()(levels)
    assert torch.float32 in recorder.dtypes
    assert torch.float64 not in recorder.dtypes
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
