import pytest
import torch
from support import data

from retrofpn_plugin.host import patch_attention


@pytest.mark.parametrize(
    ("name", "enable_rpe", "point_counts"),
    [("pt-v3m1", False, (700,)), ("pt-v3m1", True, (500, 20)), ("pt-v3m2", False, (300, 200))],
)
def test_chunked_attention_gives_the_hosts_logits(config, monkeypatch, name, enable_rpe, point_counts):
    from pointcept.models import build_model

    options = dict(enable_rpe=enable_rpe, enable_flash=False, enc_patch_size=(32,) * 5, dec_patch_size=(32,) * 4)
    cfg = config(f"semantic_kitti/semseg-{name}-0-slim", **{f"model.backbone.{key}": options[key] for key in options})
    model, batch = build_model(cfg.model).eval(), data.make_batch(point_counts)
    score_sizes = []
    for module in model.modules():
        if isinstance(module, torch.nn.Softmax):
            module.register_forward_hook(lambda _, __, scores: score_sizes.append(scores.numel()))

    def compute_logits():
        score_sizes.clear()
        torch.manual_seed(0)
        with torch.no_grad():
            return model(dict(batch))["seg_logits"]

    expected, max_elements = compute_logits(), 2**13
    assert max(score_sizes) > max_elements
    monkeypatch.setitem(patch_attention.MAX_SCORE_ELEMENTS, "cpu", max_elements)
    patch_attention.bound_attention_memory(model)
    torch.testing.assert_close(compute_logits(), expected)
    assert max(score_sizes) <= max_elements
