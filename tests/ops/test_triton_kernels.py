import re

import pytest
import torch
from support.data import ROOT
from support.processes import run_python

from retrofpn_plugin.host.doctor import DEFAULT_VARIANTS
from retrofpn_plugin.ops.attention import ATTENTION
from retrofpn_plugin.ops.dispatch import Backend

pytest.importorskip("triton")


def test_every_kernel_compiles_for_ampere_and_hopper():
    lines = run_python(ROOT / "tests/support/compile_triton.py", TRITON_INTERPRET=None).stdout.splitlines()
    sources = "".join(
        path.read_text()
        for path in (ROOT / "retrofpn_plugin/ops").rglob("*.py")
        if "triton" in str(path.relative_to(ROOT))
    )
    names = re.findall(r"^def (\w+)_kernel\(", sources, re.MULTILINE)
    assert set(lines) == {f"{name}_kernel {capability}" for name in names for capability in (80, 90)}


@pytest.mark.parametrize(
    ("table", "variant"),
    [
        *((table, variant) for table, variant in DEFAULT_VARIANTS if Backend.TRITON in table.kernel_loaders),
        (ATTENTION, (4, 12, 16, torch.float16, False)),
        (ATTENTION, (1, 32, 3, torch.bfloat16, False)),
    ],
)
def test_kernels_pass_the_first_use_check(table, variant):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    assert table.get_kernel_error(Backend.TRITON, device, *variant) is None
