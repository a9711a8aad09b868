#!/bin/sh
# Makes .venv in the repository, with the package and what its tests need.
set -eu
cd "$(dirname "$0")/.."
[ -x .venv/bin/pip ] || python3 -m venv .venv
.venv/bin/pip install --quiet torch==2.13.0 --editable ".[test]"
