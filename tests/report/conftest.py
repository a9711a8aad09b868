import pytest
from support.run_directories import BASELINE_IOUS, IOU_GAINS, write_standalone_run


@pytest.fixture
def runs_directory(tmp_path):
    """A baseline and a head for each of three seeds. Sorting by name would pair them wrongly."""
    for seed, (iou, gain) in enumerate(zip(BASELINE_IOUS, IOU_GAINS, strict=True)):
        write_standalone_run(tmp_path / f"runs/z<b>{seed}", seed, iou, None)
        write_standalone_run(tmp_path / f"runs/head{2 - seed}", seed, iou + gain, {})
    return tmp_path / "runs"
