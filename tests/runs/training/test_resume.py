import gzip

import pytest
import torch
from rich.progress import Progress
from support.formats import FORMAT_1

from retrofpn_plugin import InputError, UFONet
from retrofpn_plugin.runs.training.batches import generate_shape_batches
from retrofpn_plugin.runs.training.classification import Classifier
from retrofpn_plugin.runs.training.datasets import load_shapes
from retrofpn_plugin.utils.device import get_default_device
from retrofpn_plugin.workflows.classify import Settings, run_classifier


@pytest.fixture
def checkpoint_path(tmp_path):
    """A format 1 checkpoint after the first of two steps."""
    path = tmp_path / "ufonet-unfinished.pth"
    path.write_bytes(gzip.decompress((FORMAT_1 / f"{path.name}.gz").read_bytes()))
    return path


def test_format_1_checkpoint_resumes_from_its_weights_momentum_and_learning_rate(checkpoint_path, tmp_path):
    saved = torch.load(checkpoint_path, weights_only=True)
    settings = Settings(**saved["settings"])
    record = run_classifier(settings, tmp_path, None, Progress(disable=True))

    model = Classifier(UFONet(**record.network)).to(get_default_device())
    model.load_state_dict(saved["state_dict"])
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.load_state_dict(saved["optimizer"])
    batch = next(generate_shape_batches(load_shapes(None, "train", settings.classes), settings.seed, first_step=1))
    loss = model(batch)["loss"]
    loss.backward()
    optimizer.step()

    assert record.losses["loss"] == [*saved["history"]["losses"]["loss"], pytest.approx(loss.item())]
    weights = torch.load(tmp_path / "ufonet/model.pth", weights_only=True)["state_dict"]
    torch.testing.assert_close(weights, dict(model.cpu().state_dict()))


def test_newer_checkpoint_format_is_rejected(checkpoint_path, tmp_path):
    saved = torch.load(checkpoint_path, weights_only=True)
    torch.save(saved | dict(format_version=2), checkpoint_path)
    with pytest.raises(InputError, match="newer release"):
        run_classifier(Settings(**saved["settings"]), tmp_path, None, Progress(disable=True))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (dict(state_dict=dict(weight=torch.tensor(torch.nan))), "non-finite weights"),
        (dict(data_digest="other"), "training data has changed"),
        (None, "Cannot resume from"),
    ],
)
def test_invalid_checkpoint_is_rejected(checkpoint_path, tmp_path, overrides, message):
    saved = torch.load(checkpoint_path, weights_only=True)
    if overrides:
        torch.save(saved | overrides, checkpoint_path)
    else:
        checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:1000])
    with pytest.raises(InputError, match=message):
        run_classifier(Settings(**saved["settings"]), tmp_path, None, Progress(disable=True))


def test_divergence_keeps_the_checkpoint(checkpoint_path, tmp_path, monkeypatch):
    content, settings = checkpoint_path.read_bytes(), torch.load(checkpoint_path, weights_only=True)["settings"]
    monkeypatch.setattr(Classifier, "forward", lambda model, batch: dict(loss=next(model.parameters()).sum() / 0))
    with pytest.raises(InputError, match="diverged at step 2"):
        run_classifier(Settings(**settings), tmp_path, None, Progress(disable=True))
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {checkpoint_path.name: content}
