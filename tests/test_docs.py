"""The manual's Python examples run, and what it names exists."""

import re

import pytest
from generate_api_reference import OUTPUT_PATH, render_reference
from support.data import ROOT

from retrofpn_plugin.host.config_installation import list_bundled_configs


def read_examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_python_reference():
    scope = {}
    for example in read_examples("python.md"):
        exec(example, scope)
    assert [tuple(x.shape) for x in scope["logits"]] == [(1000, 20), (250, 20), (60, 20)]
    assert scope["cls_logits"].shape == (2, 40)


def test_a_users_own_backbone():
    scope = {}
    for example in read_examples("own-backbone.md")[:3]:
        exec(example, scope)
    assert scope["again"].eval()(scope["batch"])["seg_logits"].equal(scope["seg_logits"])
    assert all(parameter.grad is not None for parameter in scope["model"].parameters())


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))])
def test_links_and_configs_exist(page):
    text = (ROOT / page).read_text()
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (ROOT / page).parent.joinpath(link).exists()
    for name in re.findall(r"\w+/(?:semseg|cls)-[\w-]*(?:retrofpn|ufonet|slim|kpfcnn|mink18)[\w-]*", text):
        assert f"{name}.py" in list_bundled_configs()


def test_the_api_reference_is_current():
    assert OUTPUT_PATH.read_text(encoding="utf-8") == render_reference(), "run tools/generate_api_reference.py"
