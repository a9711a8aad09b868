"""Threading and disk caching of the Numba kernels."""

import os
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch
from support.processes import run_python

import retrofpn_plugin
from retrofpn_plugin.ops.numba_utils import threads


@pytest.mark.parametrize("has_openmp", [True, False])
@pytest.mark.parametrize("thread_count", [1, 2])
def test_jobs_use_the_torch_thread_count_and_propagate_errors(monkeypatch, thread_count, has_openmp):
    if not has_openmp:
        monkeypatch.setattr(threads, "_gomp_parallel", None)
    thread_ids, previous_count = set(), torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        threads.run_jobs([lambda: (time.sleep(0.02), thread_ids.add(threading.get_ident()))] * 8, work=10**6)
        with pytest.raises(ZeroDivisionError):
            threads.run_jobs([lambda: 1 / 0] * 2, work=10**6)
    finally:
        torch.set_num_threads(previous_count)
    assert len(thread_ids) == thread_count


def test_kernels_run_in_forked_loader_workers_and_after_omp_num_threads_is_set():
    code = """
import os, signal, threading, time, torch
signal.alarm(200)
torch.set_num_threads(2)
os.environ["OMP_NUM_THREADS"] = "1"
from retrofpn_plugin.ops import knn
from retrofpn_plugin.ops.numba_utils import threads
cloud = torch.rand(9000, 3), torch.zeros(9000, dtype=torch.long)
find_neighbours = lambda _: knn(*cloud, *cloud, 4)[0]
expected = find_neighbours(None)
loader = torch.utils.data.DataLoader(
    range(2), num_workers=1, collate_fn=find_neighbours, multiprocessing_context="fork"
)
assert [torch.equal(actual, expected) for actual in (*loader, find_neighbours(None))] == [True] * 3
thread_ids = set()
threads.run_jobs([lambda: (time.sleep(0.02), thread_ids.add(threading.get_ident()))] * 8, work=10**6)
assert len(thread_ids) == 2 == torch.get_num_threads()
"""
    run_python("-c", code)


def test_compiled_code_is_cached_for_a_read_only_install(tmp_path):
    package = tmp_path / "site" / "retrofpn_plugin"
    shutil.copytree(Path(retrofpn_plugin.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "ops" / "attention" / "__pycache__").touch()  # prevents even root from creating the directory
    code = """
import torch
from retrofpn_plugin import ops
from retrofpn_plugin.ops.attention import numba_kernel
x = torch.rand(4, 3)
ops.neighbour_attention(x, x, x, x, x, torch.zeros(4, 1, dtype=torch.long), 1)
kernels = numba_kernel._make_forward_kernel(1, 3), numba_kernel._make_backward_kernel(1, 3)
print(numba_kernel.__file__, sum(len(kernel.stats.cache_misses) for kernel in kernels))
"""
    environment = dict(XDG_CACHE_HOME=str(tmp_path / "cache"), HOME=str(tmp_path), NUMBA_CACHE_DIR=None)
    outputs = [run_python("-c", code, cwd=package.parent, **environment).stdout.split() for _ in range(2)]
    assert [miss_count for _, miss_count in outputs] == ["2", "0"]
    assert outputs[0][0].startswith(f"{package}{os.sep}")
