import configparser

from support.data import ROOT


def test_the_wheel_lists_every_package():
    """The list is explicit, as `configs/` lies outside the package. An editable install would hide an omission."""
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    files = [path for pattern in ("*.py", "*.jinja") for path in (ROOT / "retrofpn_plugin").rglob(pattern)]
    packages = {".".join(path.parent.relative_to(ROOT).parts) for path in files}
    assert set(config["options"]["packages"].split()) == packages | {"retrofpn_plugin.configs"}
