import pytest
import torch

from retrofpn_plugin import InputError
from retrofpn_plugin.workflows import convert


def test_file_created_during_conversion_is_not_replaced(tmp_path, monkeypatch):
    checkpoint_path, output_path = tmp_path / "in.pth", tmp_path / "out.pth"
    torch.save(dict(state_dict=dict(weight=torch.ones(1))), checkpoint_path)

    def create_file_and_convert(state_dict, source_name):
        output_path.write_text("user")
        return state_dict

    monkeypatch.setattr(convert, "convert_authors_state_dict", create_file_and_convert)
    with pytest.raises(InputError, match="was created while this command ran"):
        convert.convert_checkpoint(checkpoint_path, output_path)
    assert output_path.read_text() == "user"
