"""Every registered model can be copied and pickled while Pointcept's trainer holds it."""

import copy
import pickle
import threading
import weakref

import pytest
import torch
from support import data
from torch.optim.swa_utils import AveragedModel

BACKBONES = ["spunet-v1m1-0", "spunet-v1m3-0", "oacnns-v1m1-0", "pt-v1-0", "pt-v2m2-0", "pt-v3m1-0", "pt-v3m2-0"]
CONFIGS = [
    *(f"semantic_kitti/semseg-{name}-slim-retrofpn" for name in [*BACKBONES, "kpfcnn-1-deform"]),
    "semantic_kitti/semseg-kpfcnn-1-deform-slim",
    "modelnet40/cls-ufonet-0-hdf5",
]


def create_copies(model):
    return [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), AveragedModel(model)]


def compute_seeded_output(model, batch):
    torch.manual_seed(0)  # PTv3 shuffles its serialisation orders in evaluation too.
    with torch.no_grad():
        return model.eval()(dict(batch))


@pytest.mark.parametrize("name", CONFIGS)
def test_copies_before_and_after_a_step_are_independent_of_the_original(config, name):
    from pointcept.engines.hooks import HookBase
    from pointcept.engines.train import TrainerBase
    from pointcept.models import build_model

    cfg, trainer = config(name), TrainerBase()
    trainer.writer = threading.Lock()  # Like the real writer, it cannot be pickled.
    model = build_model(cfg.model)
    if isinstance(model, HookBase):
        model.trainer = weakref.proxy(trainer)  # As ModelHook does.
    backbone = cfg.model.get("backbone", dict(in_channels=3))
    batch = data.make_batch((260, 260), backbone["in_channels"], voxel_size=0.5, grid_extent=70)
    batch |= dict(category=torch.tensor([0, 1]), condition=list(backbone.get("conditions", ["unused"])))

    copies_before, expected_before = create_copies(model), compute_seeded_output(model, batch)
    model.train()(dict(batch))["loss"].backward()
    copies_after, expected_after = create_copies(model), compute_seeded_output(model, batch)
    for parameter in model.parameters():
        parameter.data.zero_()
    for copies, expected in ((copies_before, expected_before), (copies_after, expected_after)):
        for model_copy in copies:
            torch.testing.assert_close(compute_seeded_output(model_copy, batch), expected)
    assert not isinstance(model, HookBase) or model.trainer.writer is trainer.writer
