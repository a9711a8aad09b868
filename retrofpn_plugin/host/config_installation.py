"""Copies our configs into a Pointcept checkout."""

import hashlib
import json
from pathlib import Path

from .. import configs  # setup.cfg maps the top-level configs/ here
from ..utils.atomic import stage_output
from ..utils.errors import InputError

MANIFEST_FILE = ".retrofpn-configs.json"  # the hash of each file as we wrote it


def list_bundled_configs() -> dict[str, Path]:
    """Return the path of each config in this package, by its path relative to `configs/`."""
    root = Path(configs.__file__).parent
    return {path.relative_to(root).as_posix(): path for path in sorted(root.glob("*/*.py"))}


def install_configs(checkout: Path) -> dict[str, str]:
    """Return each config's status: "added", "updated", "current", or "kept" if the user changed it."""
    config_directory = checkout / "configs"
    if not (config_directory / "_base_" / "default_runtime.py").is_file():
        raise InputError(
            f"{checkout} is not a Pointcept checkout: it has no configs/_base_/default_runtime.py. "
            "Give the directory that you cloned."
        )
    manifest_path = config_directory / MANIFEST_FILE
    try:
        manifest = dict(json.loads(manifest_path.read_bytes())) if manifest_path.exists() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{manifest_path} is corrupt ({error}). Delete it and run this again.") from error
    install_statuses = {}
    for name, source in list_bundled_configs().items():
        target, bundled_digest = config_directory / name, _compute_digest(source)
        current_digest = _compute_digest(target) if target.exists() else None
        if current_digest not in (None, bundled_digest, manifest.get(name)):
            install_statuses[name] = "kept"
            continue
        install_statuses[name] = {None: "added", bundled_digest: "current"}.get(current_digest, "updated")
        if current_digest != bundled_digest:
            with stage_output(target, overwrite=True) as path:
                path.write_bytes(source.read_bytes())
        manifest[name] = bundled_digest
    with stage_output(manifest_path, overwrite=True) as path:
        path.write_text(json.dumps(manifest, indent=1))
    return install_statuses


def _compute_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
