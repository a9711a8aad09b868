import os
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from support import data

from retrofpn_plugin import InputError, RetroFPN
from retrofpn_plugin.checkpoints import load_authors_head, read_weights
from retrofpn_plugin.host.authors_checkpoint import convert_authors_state_dict
from retrofpn_plugin.workflows.convert import convert_checkpoint


class MkdirOnUnpickle:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_read_weights_does_not_execute_pickled_code(tmp_path):
    layer, path, marker_directory = torch.nn.Linear(2, 2), tmp_path / "model.pth", tmp_path / "executed"
    scheduler = torch.optim.lr_scheduler.OneCycleLR(torch.optim.AdamW(layer.parameters()), 1, 10)
    extras = [np.float64(1), Counter(a=1), defaultdict(dict, a={}), scheduler.get_lr, MkdirOnUnpickle(marker_directory)]
    torch.save(dict(state_dict=layer.state_dict(prefix="module."), epoch=7, extras=extras), path)
    state, epoch = read_weights(path)
    torch.testing.assert_close(state, dict(layer.state_dict()))
    assert epoch == 7
    assert not marker_directory.exists()


def test_read_weights_rejects_invalid_files(tmp_path):
    path = tmp_path / "model.pth"
    with pytest.raises(InputError, match="No such file"):
        read_weights(path)
    torch.save(torch.nn.Linear(2, 2), path)
    with pytest.raises(InputError, match="no state_dict"):
        read_weights(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="not truncated"):
        read_weights(path)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("key", ["weight", "running_var"])
def test_one_non_finite_value_is_refused_by_read_weights_and_convert(tmp_path, key, value):
    state_dict, path = torch.nn.BatchNorm1d(3).half().state_dict(), tmp_path / "model.pth"
    state_dict[key][1] = value
    torch.save(dict(state_dict=state_dict), path)
    for load in (read_weights, lambda path: convert_checkpoint(path, tmp_path / "output.pth")):
        with pytest.raises(InputError, match=f"model.pth has non-finite weights .* 1 of 5 tensors, first in {key}"):
            load(path)


def test_load_authors_head_refuses_non_finite_weights():
    _, state = data.read_golden_file("retro_head")
    state["cls1.1.bias"][0] = torch.nan
    with pytest.raises(InputError, match=r"non-finite weights .* cls1\.1\.bias"):
        convert_authors_state_dict(state | {"patch_embed.proj.0.weight": torch.ones(1)}, "authors.pth")


def test_load_authors_head_lists_mismatched_and_missing_keys():
    _, state = data.read_golden_file("retro_head_norm_classifier")
    message = r"Unexpected keys or shapes: .*rt1.mlp_bottleneck.0.weight.*Missing keys: .*stages.2"
    with pytest.raises(InputError, match=message):
        load_authors_head(RetroFPN((8, 12, 16), 13), state)


def test_convert_lists_unexpected_keys_and_does_not_overwrite(tmp_path):
    _, state = data.read_golden_file("retro_head")
    state["patch_embed.proj.0.weight"] = torch.ones(1)
    input_path, output_path = tmp_path / "input.pth", tmp_path / "output.pth"
    for unexpected_keys in (["seg_head.0.weight", "other.bias"], ["rt1.gav.linear_w.weight", "cls9.1.bias"]):
        torch.save(dict(state_dict=state | dict.fromkeys(unexpected_keys, torch.ones(1))), input_path)
        with pytest.raises(InputError, match=", ".join(unexpected_keys)):
            convert_checkpoint(input_path, output_path)
        assert not output_path.exists()
    with pytest.raises(InputError, match="already exists"):
        convert_checkpoint(input_path, input_path)
