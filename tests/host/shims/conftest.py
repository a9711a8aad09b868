import importlib

import pytest
import torch

from retrofpn_plugin.host.shims import probes, selection


@pytest.fixture(params=["cpu", "cuda"][: 1 + torch.cuda.is_available()])
def torch_device(request):
    return request.param


@pytest.fixture
def import_real_package(torch_device):
    """Return a function that imports a real package, or skips the test if that cannot run on `torch_device`."""

    def import_or_skip(probe_name, module_name=None):
        error = selection.find_package_error(probe_name) or probes.run_probe(probe_name, torch_device)
        if error:
            pytest.skip(f"needs the real {probe_name} on {torch_device}: {error}")
        module = importlib.import_module(module_name or probe_name)
        if module.__name__.startswith("retrofpn_plugin"):
            pytest.skip(f"{probe_name} is replaced by its shim in this process")
        return module

    return import_or_skip
