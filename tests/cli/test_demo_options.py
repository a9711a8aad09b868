import pytest

from retrofpn_plugin import InputError
from retrofpn_plugin.cli import app


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--votes 10", "segment does not accept --votes. Pass --task classify"),
        ("--epochs 1 --classes a --time-limit 0 --bfloat16", "--epochs, --classes, --time-limit, --bfloat16"),
        ("--task classify --grid-size 0.1", "classify does not accept --grid-size. Pass --task segment"),
        ("--grid-size inf", "--grid-size must be finite"),
    ],
)
def test_inapplicable_option_is_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        app(["demo", "--out", str(tmp_path), *options.split()], standalone_mode=False)
