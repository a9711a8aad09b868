import gc
import sys

import pytest

from retrofpn_plugin.host import fast_import


@pytest.fixture
def _installed_package(tmp_path, monkeypatch):
    (tmp_path / "slow_package.py").write_text("VALUE = 3\ndef double(value):\n    return 2 * value\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(fast_import, "DEFERRED_PACKAGES", dict(slow_package=("double",), absent_package=()))
    yield
    sys.modules.pop("slow_package", None)


@pytest.mark.usefixtures("_installed_package")
def test_package_is_imported_at_first_use():
    with fast_import.accelerate_host_import():
        import slow_package
        from slow_package import double

        assert "absent_package" not in sys.modules
    assert ("slow_package" in sys.modules, gc.isenabled()) == (False, True)
    assert (double(4), slow_package.VALUE) == (8, 3)
    assert sys.modules["slow_package"].__file__.endswith("slow_package.py")
