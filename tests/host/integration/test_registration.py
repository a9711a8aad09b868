"""The plugin is registered in Pointcept in every process, and works with Pointcept's losses."""

import os
import pickle
import re
import sys

import pytest
import torch
from support import data, ranks
from support.processes import run_cli, run_on_two_ranks, run_python

from retrofpn_plugin import InputError

CRITERIA = {
    "cross-entropy": dict(type="CrossEntropyLoss"),
    "weighted": dict(type="CrossEntropyLoss", weight=[1.0, 2.0, 3.0, 4.0, 5.0]),
    "smoothed": dict(type="CrossEntropyLoss", label_smoothing=0.1),
    "lovasz": dict(type="LovaszLoss", mode="multiclass"),
    "focal": dict(type="FocalLoss"),
}


@pytest.mark.parametrize(
    "imports",
    [
        "import retrofpn_plugin, pointcept.engines.train",
        "import pointcept.engines.train, retrofpn_plugin; importlib.reload(retrofpn_plugin)",
        "import retrofpn_plugin.host.models, pointcept.datasets; importlib.reload(retrofpn_plugin.host.models)",
    ],
)
def test_registration_is_independent_of_import_order(host, tmp_path, imports):
    (tmp_path / "check.py").write_text(f"""
import importlib, sys
for name in [name for name in sys.modules if name.startswith("retrofpn_plugin") and ".ops" not in name]:
    del sys.modules[name]  # Undo the import by `retrofpn run`. torch registers an operator once per process.
sys.modules["wrapt.importer"]._post_import_hooks.clear()
{imports}
from pointcept.datasets.transform import TRANSFORMS
from pointcept.models.builder import MODELS
from pointcept.models.losses.builder import LOSSES
assert all(MODELS.get(name) for name in ("RetroFPNSegmentor", "KPFCNN", "UFONetClassifier"))
assert LOSSES.get("HierarchicalSupervisionLoss") and TRANSFORMS.get("DerivedFeatures")
assert not any(name.startswith("retrofpn_plugin.workflows") for name in sys.modules)
""")
    run_cli("run", tmp_path / "check.py", POINTCEPT_ROOT=str(host))


def test_spawned_worker_registers_plugin_from_pickled_config(host, config, tmp_path):
    cfg = config("semantic_kitti/semseg-kpfcnn-0-slim-retrofpn")
    cfg.custom_imports.imports.append("colorsys")  # Represents a user's module.
    (tmp_path / "cfg").write_bytes(pickle.dumps(cfg))
    (tmp_path / "spawn.py").write_text("""
import pickle, sys, torch
from pointcept.models.builder import MODELS

def check_worker(rank, pickled_config):
    sys.modules.pop("colorsys", None)
    cfg = pickle.loads(pickled_config)
    assert MODELS.get(cfg.model.type) and cfg.batch_size == 3 and "colorsys" in sys.modules

if __name__ == "__main__":
    torch.multiprocessing.spawn(check_worker, (open("cfg", "rb").read(),))
""")
    run_cli("run", "spawn.py", cwd=tmp_path, POINTCEPT_ROOT=str(host))


def test_unpickling_config_imports_plugin(host, config, tmp_path):
    """Without `retrofpn run`, a worker has not imported the package."""
    (tmp_path / "cfg").write_bytes(pickle.dumps(config("semantic_kitti/semseg-kpfcnn-0-slim-retrofpn")))
    code = "import pickle, sys; pickle.load(open('cfg', 'rb')); assert 'retrofpn_plugin.host.pickling' in sys.modules"
    run_python("-c", code, cwd=tmp_path, PYTHONPATH=os.pathsep.join([str(host), *sys.path]))


def test_distributed_training_from_pickled_configs(config, tmp_path):
    configs = [config(f"semantic_kitti/semseg-{name}-0-slim-retrofpn") for name in ("spunet-v1m1", "pt-v2m2")]
    rank_results = run_on_two_ranks(ranks.train_from_pickled_configs, tmp_path, pickle.dumps(configs))
    for _, rank0_result, rank1_result in zip(configs, *rank_results, strict=True):
        ranks.assert_ranks_trained_identically(rank0_result, rank1_result)


@pytest.mark.parametrize("ignore_index", [-1, 255])
@pytest.mark.parametrize("name", CRITERIA)
def test_pointcept_criteria_on_multi_label_single_label_and_unlabelled_levels(name, ignore_index):
    from pointcept.models.losses.builder import LOSSES

    cfg = dict(CRITERIA[name], ignore_index=ignore_index)
    loss = LOSSES.build(dict(type="HierarchicalSupervisionLoss", criteria=[cfg], level_weights=(2, 3, 4)))
    labels = [torch.tensor(level) for level in ([0, 4, ignore_index, 1], [ignore_index, 2], [ignore_index] * 2)]
    logits = [torch.randn(len(level), 5, requires_grad=True) for level in labels]
    total_loss, criterion = loss(logits, labels), LOSSES.build(cfg)
    total_loss.backward()
    torch.testing.assert_close(total_loss, 2 * criterion(logits[0], labels[0]) + 3 * criterion(logits[1], labels[1]))
    assert torch.equal(logits[2].grad, torch.zeros(2, 5))


def test_hierarchical_loss_can_be_configured_explicitly(config):
    from pointcept.models import build_model

    model = config("semantic_kitti/semseg-kpfcnn-0-slim-retrofpn").model
    loss = dict(type="HierarchicalSupervisionLoss", criteria=model.criteria, level_weights=(1, 0, 0, 0, 2))
    output = build_model({**model, "criteria": [loss]})(data.make_batch())
    torch.testing.assert_close(output["loss"], output["loss_level0"] + 2 * output["loss_level4"])
    with pytest.raises(InputError, match=r"must be the only entry of model\.criteria"):
        build_model({**model, "criteria": [loss, *model.criteria]})
    with pytest.raises(InputError, match="different ignore_index values"):
        build_model({**model, "criteria": [*model.criteria, dict(type="CrossEntropyLoss", ignore_index=255)]})


def test_classifier_rejects_invalid_labels_mixed_scenes_and_unknown_options():
    from pointcept.models import build_model

    model = build_model(dict(type="UFONetClassifier", num_classes=5, in_channels=4, centres=(16, 8)))
    with pytest.raises(InputError, match="label 5, out of range for num_classes=5"):
        model(data.make_batch() | dict(category=torch.tensor([0, 5])))
    with pytest.raises(InputError, match="mix_prob=0"):
        model(data.make_batch() | dict(category=torch.tensor([0, 1, 2, 3])))
    with pytest.raises(InputError, match="Did you mean 'heads'"):
        build_model(dict(type="UFONetClassifier", head=2))


def test_documented_custom_backbone_trains_in_pointcept():
    from pointcept.models import build_model

    namespace = {}
    for example in re.findall(r"```python\n(.*?)```", (data.ROOT / "docs/own-backbone.md").read_text(), re.DOTALL):
        exec(example, namespace)
    model = build_model(namespace["model"])
    model(data.make_batch())["loss"].backward()
    assert not data.find_invalid_gradients(model)


@pytest.mark.parametrize(
    ("options", "is_replaced"),
    [(dict(ignore_index=-1, loss_weight=2), True), (dict(ignore_index=-1, class_seen=[1, 2]), False), (dict(), False)],
)
def test_lovasz_loss_equals_the_stock_one(host, options, is_replaced):
    from pointcept.models.losses.builder import LOSSES

    config = dict(type="LovaszLoss", mode="multiclass", **options)
    (criterion,) = LOSSES.build(dict(type="HierarchicalSupervisionLoss", criteria=[config])).criteria
    stock_criterion = LOSSES.build(config)
    assert (type(criterion) is not type(stock_criterion)) == is_replaced
    logits, labels = torch.randn(300, 9, requires_grad=True), torch.randint(-1, 6, (300,))
    losses = criterion(logits, labels), stock_criterion(logits, labels)
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, logits)) for loss in losses))
