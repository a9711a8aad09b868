"""`retrofpn run`: which shims it selects, and which processes get them."""

import importlib.util
import json
import os
import sys

import pytest
import torch
from support.processes import run_cli

from retrofpn_plugin import InputError
from retrofpn_plugin.host.launcher import run_script
from retrofpn_plugin.host.shims import selection
from retrofpn_plugin.host.shims.cuda import redirect_cuda_to_cpu

requires_cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, torch is not patched")


def run_code(directory, code, *args, **options):
    """Modules that the test wrote in `directory` take precedence over installed ones."""
    (script := directory / "a script é.py").write_text(code)
    return run_cli("run", script, *args, cwd=directory, **options)


def test_the_script_gets_every_argument_and_sets_the_exit_code(tmp_path):
    args = ["--help", "--options", "a=[1, 2]", "-x", "--", "b"]
    code = "import json, sys\nprint(json.dumps([__name__, __file__, *sys.argv]))\nsys.exit(7)"
    process, script = run_code(tmp_path, code, *args, check=False), str(tmp_path / "a script é.py")
    assert (process.returncode, json.loads(process.stdout)) == (7, ["__main__", script, script, *args])


def test_only_a_python_script_is_run(tmp_path):
    with pytest.raises(InputError, match="not a Python script"):
        run_script(tmp_path / "train.sh", [])


def test_a_working_package_is_used_and_a_broken_one_is_replaced_in_spawned_workers_too(tmp_path):
    (tmp_path / "torch_scatter.py").write_text("def segment_csr(src, indptr, reduce):\n    return src")
    (tmp_path / "torch_cluster.py").write_text("raise OSError('undefined symbol: at::knn')")
    (tmp_path / "open3d.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    (tmp_path / "peft.py").write_text("")
    code = """
import torch, torch_scatter, torch_cluster, open3d, pytest
import spconv.pytorch as spconv
from flash_attn import flash_attn_varlen_qkvpacked_func
from peft import LoraConfig
from torch_geometric.nn.pool import voxel_grid

def check_imports(rank):
    assert torch_scatter.__name__ == "torch_scatter" and "shims" in torch_cluster.__name__
    assert voxel_grid(torch.eye(3).cuda(), 1).tolist() == [1, 2, 4]
    assert spconv.modules.is_spconv_module(spconv.SubMConv3d(1, 1, 3))
    with pytest.raises(AttributeError, match="libgl1"):
        open3d.geometry
    with pytest.raises(ImportError, match="pip install peft"):
        LoraConfig(r=1)
    print("checked", rank)

if __name__ == "__main__":
    check_imports("parent")
    torch.multiprocessing.spawn(check_imports)
"""
    process = run_code(tmp_path, code)
    assert process.stdout.splitlines() == ["checked parent", "checked 0"]
    assert "torch_cluster replaces an installed package that fails: OSError: undefined symbol" in process.stderr
    assert "libGL.so.1" in process.stderr


def test_a_pyg_that_lacks_its_kernel_keeps_its_other_functions(tmp_path):
    package = tmp_path / "torch_geometric"
    (package / "nn").mkdir(parents=True)
    (package / "__init__.py").write_text("import sys\nSAW_SHIM = 'shims' in repr(sys.modules.get('torch_scatter'))")
    (package / "nn/__init__.py").write_text("from . import pool")
    (package / "nn/pool.py").write_text("def voxel_grid(*args):\n    raise ImportError('requires `pyg-lib`')")
    code = """
import torch, torch_geometric
from torch_geometric.nn.pool import voxel_grid
assert not torch_geometric.SAW_SHIM and voxel_grid(torch.eye(3), 1).tolist() == [1, 2, 4]
"""
    assert "requires `pyg-lib`" in run_code(tmp_path, code).stderr
    run_code(tmp_path, code, RETROFPN_SHIMS="voxel_grid,torch_scatter")


@pytest.fixture
def simulated_gpu(tmp_path, monkeypatch):
    """Only the packages that the test writes to `tmp_path` are installed."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv(selection.SHIMS_VARIABLE, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(selection, "_is_installed", lambda name: (tmp_path / f"{name}.py").exists())
    monkeypatch.setattr(selection, "find_package_error", selection.find_package_error.__wrapped__)
    return selection.select_shims.__wrapped__


@pytest.mark.parametrize(("triton_error", "expected"), [(None, "spconv_triton"), ("no C compiler", "spconv")])
def test_a_gpu_package_that_kills_the_process_is_replaced(simulated_gpu, tmp_path, monkeypatch, triton_error, expected):
    (tmp_path / "spconv.py").write_text("import os, signal\nos.kill(os.getpid(), signal.SIGFPE)")
    (tmp_path / "spconv_triton.py").touch()
    monkeypatch.setattr(selection.probes, "run_probe", lambda name, device: triton_error)
    shims = simulated_gpu()
    assert {name: reason for name, reason in shims.items() if "spconv" in name} == {
        expected: "its probe crashed with exit code -8"
    }


def test_a_misspelt_shim_is_refused(simulated_gpu, monkeypatch):
    monkeypatch.setenv(selection.SHIMS_VARIABLE, "pointops, torch_scater")
    with pytest.raises(InputError, match="Did you mean 'torch_scatter'"):
        simulated_gpu()


def test_fast_pointops_replaces_the_functions_of_a_real_package(tmp_path):
    (tmp_path / "pointops.py").write_text("knn_query = aggregation = None")
    code = """
import pointops, retrofpn_plugin.host.fast_pointops
assert pointops.knn_query.__module__.startswith("retrofpn_plugin") and pointops.aggregation is None
"""
    run_code(tmp_path, code, RETROFPN_SHIMS="")


@pytest.mark.skipif(importlib.util.find_spec("wandb") is None, reason="needs wandb")
def test_wandb_logs_offline_without_credentials(tmp_path):
    environment = dict.fromkeys([name for name in os.environ if name.startswith("WANDB_")] + ["NETRC"])
    environment |= dict(HOME=str(tmp_path), WANDB_ERROR_REPORTING="false")
    code = "import wandb\nwith wandb.init(settings=wandb.Settings(api_key=None)) as run:\n    assert run.offline"
    assert "logging offline" in run_code(tmp_path, code, **environment).stderr


@requires_cpu_only
def test_cuda_calls_run_on_a_cpu_until_the_block_ends(tmp_path, monkeypatch):
    def get_patched_attributes():
        return torch.Tensor.cuda, torch.nn.Module.cuda, torch.histc, torch.cuda.IntTensor

    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        torch.save(torch.ones(2), tmp_path / "from_a_gpu.pth")
    originals = get_patched_attributes()
    with redirect_cuda_to_cpu():
        assert torch.nn.Linear(1, 1).cuda()(torch.ones(1).cuda(non_blocking=True)).is_cpu
        assert torch.cuda.IntTensor([1, 2]).tolist() == [1, 2]
        counts = torch.histc(torch.tensor([-1, 0, 2, 2]), bins=3, min=0, max=2)
        assert (counts.tolist(), counts.dtype) == ([1, 0, 2], torch.int64)
        for location in (None, lambda storage, _: storage.cuda()):
            assert torch.load(tmp_path / "from_a_gpu.pth", location).tolist() == [1, 1]
    assert get_patched_attributes() == originals
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load(tmp_path / "from_a_gpu.pth")


def test_doctor_names_each_implementation_and_gives_fixes(tmp_path):
    (tmp_path / "timm.py").write_text("raise OSError('undefined symbol')")
    (tmp_path / "torch_scatter.py").write_text("raise OSError('built for another torch')")
    path = os.pathsep.join(entry for entry in sys.path if not os.path.isdir(os.path.join(entry, "pointcept")))
    stdout = run_cli("doctor", cwd=tmp_path, POINTCEPT_ROOT=None, PYTHONPATH=path, COLUMNS="250").stdout
    rows = {cells[1].strip(): cells[2].strip() for line in stdout.splitlines() if len(cells := line.split("│")) > 2}
    assert rows["timm"] == "fails to import: OSError: undefined symbol"
    assert rows["torch_scatter"] == "shim (real package: OSError: built for another torch)"
    assert rows["attention on cpu"].startswith("Numba kernel, checked")
    assert f"pip install timm torch=={torch.__version__.partition('+')[0]}\n" in stdout
    assert "set POINTCEPT_ROOT" in stdout
