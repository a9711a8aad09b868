"""Pointcept's unmodified training and test scripts, on real SemanticKITTI sweeps."""

import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from retrofpn_plugin.checkpoints import read_weights

pytestmark = pytest.mark.usefixtures("sweeps")
# One epoch over the 20 sweeps in small crops.
SHORT_RUN_OPTIONS = {"epoch": 1, "eval_epoch": 1, "data.train.transform.5.point_max": 1500}


def get_config_path(name):
    return f"configs/semantic_kitti/semseg-{name}.py"


def parse_training_values(output, key):
    return [float(value) for value in re.findall(rf"Train: \[.* {key}: (\S+)", output.stdout + output.stderr)]


def read_logged_scores(log_path):
    return re.findall(r"Val result: \S+ ([\d./]+\d)", log_path.read_text())


@pytest.mark.parametrize("name", ["spunet-v1m1", "pt-v2m2"])
def test_train_validate_resume_and_test(script, tmp_path, name):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    options = SHORT_RUN_OPTIONS | {
        "epoch": 2,
        "eval_epoch": 2,
        "hooks.5.save_freq": 1,
        "mix_prob": 0.8,
        "enable_amp": True,
    }
    output = script("train", get_config_path(f"{name}-0-slim-retrofpn"), save_path=tmp_path, **options)
    tags = EventAccumulator(str(tmp_path)).Reload().Tags()["scalars"]
    for level in range(5):
        assert len(parse_training_values(output, f"loss_level{level}")) == 12
        assert f"train_batch/loss_level{level}" in tags
    assert len(read_logged_scores(tmp_path / "train.log")) == 3  # two validations and the precise test

    resumed = script("train", tmp_path / "config.py", resume=True, weight=tmp_path / "model/epoch_1.pth")
    assert parse_training_values(resumed, "Lr") == parse_training_values(output, "Lr")[6:]
    assert "Missing keys: []" in (tmp_path / "train.log").read_text()
    # The first run's predictions are renamed to result-1, so the resumed run does not reuse them.
    assert len(list(tmp_path.glob("result-1/*_pred.npy"))) == len(list(tmp_path.glob("result/*_pred.npy"))) == 2
    assert "loaded pred" not in (tmp_path / "train.log").read_text()

    script("test", tmp_path / "config.py", weight=tmp_path / "model/model_last.pth", save_path=tmp_path / "test")
    test_accuracy, final_accuracy = (
        float(read_logged_scores(tmp_path / log_name)[-1].split("/")[2]) for log_name in ("test/test.log", "train.log")
    )
    # Each run samples a random point per voxel, which moves this briefly trained model's accuracy by about 0.01.
    assert test_accuracy == pytest.approx(final_accuracy, abs=0.03)


@pytest.mark.parametrize(
    "name",
    [
        "spunet-v1m1-0-slim",
        "spunet-v1m3-0-slim",
        "oacnns-v1m1-0-slim",
        "pt-v1-0-slim",
        "pt-v2m2-0-slim",
        "pt-v3m1-0-slim",
        "pt-v3m2-0-slim",
        "kpfcnn-0-slim",
        "kpfcnn-1-deform-slim",
    ],
)
def test_loss_decreases_for_each_backbone_family(script, tmp_path, name):
    output = script(
        "train", get_config_path(f"{name}-retrofpn"), save_path=tmp_path, **SHORT_RUN_OPTIONS | dict(epoch=5)
    )
    losses = parse_training_values(output, "loss_level0")
    assert np.mean(losses[-10:]) < 0.9 * np.mean(losses[:5])
    assert len(read_logged_scores(tmp_path / "train.log")) == 2


def test_frozen_backbone_is_unchanged_and_both_variants_receive_the_same_batches(host, script, tmp_path):
    (host / "tools/batch_logger.py").write_text("""
import sys, torch
def log_batch_checksum(module, args):
    if type(module).__name__.endswith("Segmentor") and module.training:
        print("batch", args[0]["coord"].double().sum().item(), file=sys.stderr)
torch.nn.modules.module.register_module_forward_pre_hook(log_batch_checksum)
""")
    options = SHORT_RUN_OPTIONS | {"epoch": 2, "eval_epoch": 2}
    for name in ("slim", "slim-retrofpn"):
        text = f'_base_ = ["./semseg-pt-v2m2-0-{name}.py"]\n'
        text += 'custom_imports = dict(imports=["retrofpn_plugin", "batch_logger"])'
        (host / get_config_path(f"instrumented-{name}")).write_text(text)
    weight = tmp_path / "base/model/model_last.pth"
    baseline = script("train", get_config_path("instrumented-slim"), save_path=tmp_path / "base", **options)
    frozen_options = options | {"weight": weight, "model.freeze_backbone": True}
    retro = script(
        "train", get_config_path("instrumented-slim-retrofpn"), save_path=tmp_path / "head", **frozen_options
    )
    baseline_checksums, retro_checksums = (
        re.findall(r"^batch (\S+)", output.stderr, re.MULTILINE) for output in (baseline, retro)
    )
    assert len(set(baseline_checksums)) == 12
    assert baseline_checksums == retro_checksums
    initial_weights, final_weights = read_weights(weight)[0], read_weights(tmp_path / "head/model/model_last.pth")[0]
    backbone_keys = [key for key in final_weights if key.startswith("backbone.")]
    assert backbone_keys
    assert all(torch.equal(final_weights[key], initial_weights[key]) for key in backbone_keys)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model.freeze_backbone": True}, "never loaded"),
        ({"weight": "no/such.pth"}, "'no/such.pth' is not a file"),
        ({"weight": "other.pth"}, "No checkpoint key matches this model"),
    ],
)
def test_invalid_weights_fail_before_the_first_step(host, script, tmp_path, options, message):
    torch.save(dict(state_dict={"encoder.weight": torch.ones(1)}), host / "other.pth")
    output = script(
        "train",
        get_config_path("kpfcnn-0-slim-retrofpn"),
        check=False,
        save_path=tmp_path,
        **SHORT_RUN_OPTIONS,
        **options,
    )
    assert output.returncode == 1
    assert message in output.stdout + output.stderr
    assert not parse_training_values(output, "loss")


def test_train_shell_script_runs_through_the_launcher(host):
    (host / get_config_path("shell")).write_text(
        '_base_ = ["./semseg-kpfcnn-0-slim-retrofpn.py"]\nepoch = eval_epoch = 1\n'
    )
    command = ["sh", "scripts/train.sh", "-p", f"{sys.executable} -m retrofpn_plugin run", "-g", "1"]
    command += ["-d", "semantic_kitti", "-c", "semseg-shell", "-n", "shell"]
    subprocess.run(command, cwd=host, check=True, capture_output=True)
    assert len(read_logged_scores(host / "exp/semantic_kitti/shell/train.log")) == 2
