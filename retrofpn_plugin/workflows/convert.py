"""The `convert` command: converts the authors' Point Transformer V2 checkpoint for `RetroFPNSegmentor`."""

from pathlib import Path

from ..checkpoints import read_weights, write_checkpoint
from ..host.authors_checkpoint import convert_authors_state_dict
from ..utils.atomic import refuse_existing, stage_output
from ..utils.outputs import check_writable_file

CONFIG = "configs/scannet/semseg-pt-v2m2-authors-retrofpn.py"  # the config that loads the converted checkpoint


def convert_checkpoint(checkpoint_path: Path, output_path: Path) -> None:
    """Convert the checkpoint at `checkpoint_path`, and write it with its epoch to the new file `output_path`."""
    refuse_existing(output_path)
    check_writable_file(output_path)
    authors_state, epoch = read_weights(checkpoint_path)
    state_dict = convert_authors_state_dict(authors_state, str(checkpoint_path))
    with stage_output(output_path) as staging_path:
        write_checkpoint(staging_path, epoch=epoch, state_dict=state_dict)
