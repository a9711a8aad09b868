#!/bin/sh
# Runs everything that needs a GPU, with no network: the kernel and shim tests, training of the stock configs
# (with POINTCEPT_ROOT and ../shared), and the benchmarks. Arguments go to tools/benchmark.py.
set -eu
cd "$(dirname "$0")/.."
python -c "import torch; assert torch.cuda.is_available(), 'torch finds no GPU'"
python -m pytest -q -rsP tests/ops tests/layers tests/host/shims tests/retro tests/host/integration/test_stock_configs.py
python tools/benchmark.py --devices cuda --only head neighbours sampling backbones "$@"
