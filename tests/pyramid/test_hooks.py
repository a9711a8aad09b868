import copy
from concurrent.futures import ThreadPoolExecutor

import torch
from support import data

from retrofpn_plugin import RetroSegmentor
from retrofpn_plugin.kpconv import FAMILY


def run_with_callback(model, batch, callback):
    """Return `model(batch)` and the result of `callback()`, which runs once, after the backbone's last tap."""
    results = []

    def call_once(*_):
        handle.remove()
        results.append(callback())

    handle = model.backbone.classifier.register_forward_hook(call_once)
    return model(batch), results[0]


def test_concurrent_forward_passes_read_their_own_levels():
    model = RetroSegmentor(data.make_tiny_kpfcnn(), FAMILY).eval()
    first_batch, second_batch = (data.make_batch((60,), seed=seed) for seed in (0, 1))
    with ThreadPoolExecutor(1) as executor:
        actual = run_with_callback(model, first_batch, lambda: executor.submit(model, second_batch).result())
    torch.testing.assert_close(actual, (model(first_batch), model(second_batch)))


def test_copy_made_during_a_forward_pass_reads_its_own_levels():
    model = RetroSegmentor(data.make_tiny_kpfcnn(), FAMILY).eval()
    _, model_copy = run_with_callback(model, data.make_batch((60,)), lambda: copy.deepcopy(model))
    batch = data.make_batch((50,), seed=1)
    torch.testing.assert_close(model_copy(batch), model(batch))
