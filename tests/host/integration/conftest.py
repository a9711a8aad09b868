"""These tests run on a real Pointcept checkout, on the import path or at POINTCEPT_ROOT."""

import shutil
import sys

import numpy as np
import pytest
from support import data
from support.processes import run_cli, run_python

from retrofpn_plugin.host.checkout import find_checkout, prepare_host_import
from retrofpn_plugin.host.config_installation import install_configs
from retrofpn_plugin.host.shims.cuda import redirect_cuda_to_cpu


@pytest.fixture(scope="session", autouse=True)
def host(tmp_path_factory):
    """A copy of the checkout's code with our configs installed, so that the original stays untouched."""
    root = find_checkout()
    if root is None:
        pytest.skip("needs Pointcept, on the import path or at POINTCEPT_ROOT")
    copy = tmp_path_factory.mktemp("Pointcept")
    for directory in ("pointcept", "tools", "scripts", "configs"):
        shutil.copytree(
            root / directory, copy / directory, ignore=shutil.ignore_patterns("*retrofpn*", "*slim*", "*ufonet*")
        )
    install_configs(copy)
    sys.path.insert(0, str(copy))
    prepare_host_import()
    return copy


@pytest.fixture(autouse=True)
def _cuda_redirected():
    with redirect_cuda_to_cpu():
        yield


@pytest.fixture(scope="session")
def sweeps(host):
    run_python(data.get_shared_path("data/unpack"), host / "data", "semantic_kitti")
    for path in host.glob("data/semantic_kitti/dataset/sequences/08/*/*"):  # a tenth, for quick validation
        path.write_bytes(np.fromfile(path, "V16" if path.suffix == ".bin" else "V4")[::10].tobytes())


@pytest.fixture(scope="session")
def config(host):
    from pointcept.utils.config import Config

    def read_config(name, **options):
        cfg = Config.fromfile(str(host / "configs" / f"{name}.py"))
        cfg.merge_from_dict(options)
        return cfg

    return read_config


@pytest.fixture(scope="session")
def script(host):
    """Runs tools/train.py or tools/test.py, unedited."""

    def run_script(name, config_file, check=True, **options):
        settings = [f"{key}={value}" for key, value in options.items()]
        return run_cli(
            "run", f"tools/{name}.py", "--config-file", config_file, "--options", *settings, cwd=host, check=check
        )

    return run_script
