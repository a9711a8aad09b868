from retrofpn_plugin.cli.comparison import expand_option_lists


def test_expand_option_lists_accepts_pointcepts_syntax():
    arguments = "compare --options a=1 b=2 --seeds 2 --retro-options c=3 d=4 x.py"
    expected = "compare --options a=1 --options b=2 --seeds 2 --retro-options c=3 --retro-options d=4 x.py"
    assert expand_option_lists(arguments.split()) == expected.split()
