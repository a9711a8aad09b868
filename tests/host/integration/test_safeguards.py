"""Pointcept's trainer and tester, in this process, with injected failures."""

import errno
import math
import shutil
from pathlib import Path

import pytest
import torch
from support.formats import FORMAT_1

from retrofpn_plugin import InputError
from retrofpn_plugin.checkpoints import read_weights
from retrofpn_plugin.host.comparison_configs import resolve_comparison_config
from retrofpn_plugin.utils.atomic import WriteError


def build_config(run_directory, data_root=FORMAT_1 / "set", options=(), **variables):
    """A baseline with two steps in each of three epochs."""
    from pointcept.engines.defaults import default_setup

    cfg = resolve_comparison_config(data_root / "baseline.py", False, 0, ["epoch=3", *options])
    cfg.merge_from_dict(dict(save_path=str(run_directory), **variables))
    (run_directory / "model").mkdir(parents=True, exist_ok=True)
    return default_setup(cfg)


def build_trainer(*args, **options):
    from pointcept.engines.train import Trainer

    return Trainer(build_config(*args, **options))


def read_epochs(run_directory):
    return {path.name: read_weights(path)[1] for path in (run_directory / "model").iterdir()}


def fail_at_call(function, call_number, on_failure):
    calls = []

    def call_or_fail(*args):
        calls.append(args)
        return on_failure(*args) if len(calls) == call_number else function(*args)

    return call_or_fail


def test_interrupted_copy_keeps_both_checkpoints_and_the_resumed_run_is_identical(tmp_path, monkeypatch):
    def truncate_copy(source, target):
        Path(target).write_bytes(b"partial")
        raise KeyboardInterrupt

    options = ["hooks.6.save_freq=1", "mix_prob=0.5", "evaluate=False"]
    build_trainer(tmp_path / "uninterrupted", options=options).train()
    with monkeypatch.context() as patches:
        patches.setattr(shutil, "copyfile", fail_at_call(shutil.copyfile, 2, truncate_copy))
        with pytest.raises(SystemExit):
            build_trainer(tmp_path / "resumed", options=options).train()
    assert read_epochs(tmp_path / "resumed") == {"epoch_1.pth": 1, "model_last.pth": 1}

    weight = tmp_path / "resumed/model/model_last.pth"
    build_trainer(tmp_path / "resumed", options=options, resume=True, weight=str(weight)).train()
    expected = read_weights(tmp_path / "uninterrupted/model/model_last.pth")
    tolerance = 1e-2 if torch.cuda.is_available() else 0  # GPU reductions are not deterministic
    torch.testing.assert_close(read_weights(weight), expected, rtol=tolerance, atol=tolerance)


def test_full_disk_is_named_and_leaves_the_previous_checkpoints(tmp_path, monkeypatch):
    def raise_disk_full(path, content):
        raise OSError(errno.ENOSPC, "No space left on device")

    trainer = build_trainer(tmp_path)
    monkeypatch.setattr(Path, "write_bytes", fail_at_call(Path.write_bytes, 2, raise_disk_full))
    with pytest.raises(SystemExit) as exit_info:
        trainer.train()
    assert isinstance(error := exit_info.value.__context__, WriteError)
    assert str(error).endswith("model_last.pth.tmp: No space left on device")
    assert read_epochs(tmp_path) == {"model_best.pth": 1, "model_last.pth": 1}


@pytest.mark.parametrize(
    ("non_finite_steps", "has_gradient", "message", "saved_epoch"),
    [
        ([3], True, r"step 3: backbone\.\S+ is non-finite .* at step 4\.", 1),
        (range(4, 17), False, r"step 4: the loss is non-finite .* at step 13\.", 1),
        ([3, 4, 5], False, None, 8),
    ],
)
def test_training_stops_only_if_it_diverges(tmp_path, non_finite_steps, has_gradient, message, saved_epoch):
    trainer, steps = build_trainer(tmp_path, options=["epoch=8", "eval_epoch=8", "evaluate=False"]), []

    def corrupt_loss(model, inputs, output):
        steps.extend([None] * model.training)
        if model.training and len(steps) in non_finite_steps:
            output["loss"] = output["loss"] * math.nan if has_gradient else output["loss"] + math.nan

    trainer.model.register_forward_hook(corrupt_loss)
    if message:
        with pytest.raises(SystemExit) as exit_info:
            trainer.train()
        with pytest.raises(InputError, match=f"Training diverged at {message}"):
            raise exit_info.value.__context__
    else:
        trainer.train()
    assert read_epochs(tmp_path) == {"model_last.pth": saved_epoch}


def test_tester_reuses_only_its_own_predictions_and_non_finite_weights_are_refused(tmp_path):
    from pointcept.engines.test import SemSegTester

    trainer, weight = build_trainer(tmp_path), tmp_path / "weights.pth"
    state_dict = {key: value.clone() for key, value in trainer.model.state_dict().items()}

    def run_tester():
        SemSegTester(build_config(tmp_path, weight=str(weight))).test()
        return {path.parent.name: path.stat().st_mtime_ns for path in tmp_path.glob("result*/val00000_pred.npy")}

    torch.save(dict(state_dict=state_dict, epoch=1), weight)
    first_times = run_tester()
    assert run_tester() == first_times
    torch.save(dict(state_dict=state_dict, epoch=2), weight)
    times = run_tester()
    assert times["result"] != times["result-1"] == first_times["result"]

    state_dict["backbone.final.bias"][0] = math.inf
    torch.save(dict(state_dict=state_dict, epoch=3), weight)
    with pytest.raises(InputError, match=r"non-finite weights .* backbone\.final\.bias"):
        run_tester()
    trainer.cfg.weight = str(weight)
    with pytest.raises(InputError, match="non-finite weights"):
        trainer.before_train()
