"""Imports point one way, down the table in docs/development.md."""

import ast
import importlib.util

import pytest
from support.data import ROOT

PACKAGE = "retrofpn_plugin"
# Highest first. Parts on one row may not import each other, except on the last.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["__init__"],
    ["workflows"],
    ["report"],
    ["runs"],
    ["host"],
    ["data"],
    ["checkpoints"],
    ["retro", "ufo", "kpconv"],
    ["layers"],
    ["pyramid"],
    ["ops"],
    ["configs", "utils"],
]
DEPTH = {part: depth for depth, row in enumerate(LAYERS) for part in row}
# Libraries, and the only parts that may import them.
OWNERS = dict.fromkeys(["pointcept", "pointops", "spconv", "torch_scatter", "torch_geometric"], ("host",)) | dict(
    numba=("ops",),
    triton=("ops", "host"),
    typer=("cli",),
    rich=("cli", "workflows", "runs"),
    pydantic=("runs", "utils"),
    jinja2=("data", "report", "workflows"),
    **dict.fromkeys(["laspy", "plyfile", "pyproj"], ("data", "report")),
    **dict.fromkeys(["matplotlib", "plotly"], ("report",)),
)


def list_imports(source, package):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def find_forbidden_imports(path, source):
    *packages, _ = parts = path.removesuffix(".py").split("/")
    part, depth = parts[0], DEPTH[parts[0]]
    for name in list_imports(source, ".".join([PACKAGE, *packages])):
        library, other, *_ = *name.split("."), "__init__"
        if library != PACKAGE:
            allowed = part in OWNERS.get(library, [part])
        else:
            below = DEPTH.get(other, DEPTH["__init__"])
            allowed = other == part or below > depth or below == depth == len(LAYERS) - 1
        if not allowed:
            yield f"{path} imports {name}"


def test_every_import_points_down():
    files = {path.relative_to(ROOT / PACKAGE).as_posix(): path for path in (ROOT / PACKAGE).rglob("*.py")}
    assert {name.split("/")[0].removesuffix(".py") for name in files} | {"configs"} == set(DEPTH)
    assert [error for name, path in files.items() for error in find_forbidden_imports(name, path.read_bytes())] == []


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("ops/numba_utils/kd_tree.py", "from ...pyramid import Level"),
        ("retro/head.py", "from .. import ufo"),
        ("pyramid/level.py", "from retrofpn_plugin import RetroFPN"),
        ("host/models.py", "def late():\n    import retrofpn_plugin.runs.standalone_model"),
        ("workflows/demo.py", "from pointcept.models import build_model"),
        ("host/models.py", "import laspy"),
    ],
)
def test_a_forbidden_import_is_detected(path, source):
    assert len(list(find_forbidden_imports(path, source))) == 1
