from support.files import list_names

from retrofpn_plugin.utils.resume_markers import ResumeMarkers


def test_output_is_up_to_date_only_with_same_settings_until_marker_is_removed(tmp_path):
    source, staging_path, target = (tmp_path / name for name in ("source", "staged", "target"))
    source.write_text("input")
    staging_path.write_text("output")
    markers = ResumeMarkers("feet")
    markers.write_marker(source, target, staging_path)
    assert not markers.is_up_to_date(source, target)
    staging_path.rename(target)
    assert markers.is_up_to_date(source, target)
    assert not ResumeMarkers("metres").is_up_to_date(source, target)
    markers.remove_markers([target])
    assert not markers.is_up_to_date(source, target)
    assert list_names(tmp_path) == ["source", "target"]
