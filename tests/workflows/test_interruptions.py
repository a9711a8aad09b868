"""A command that is killed, or whose write fails, leaves no partial file under a final name, and can be repeated."""

import contextlib
import resource
import signal

import numpy as np
import pytest
from rich.progress import Progress
from support.files import create_ply_fields, generate_scan, list_names, write_dummy_predictions, write_las, write_ply
from support.formats import FORMAT_1
from support.processes import run_cli, run_cli_killed_before_publishing, run_cli_with_file_size_limit

from retrofpn_plugin.utils.atomic import PENDING_DIRECTORY, stage_output
from retrofpn_plugin.workflows.prepare import prepare_dataset

# Each command's arguments, and the names that it creates in out/.
COMMANDS = dict(
    prepare=(["prepare", "a.laz", "-o", "out/set"], ["set"]),
    predict=(["predict", FORMAT_1 / "demo/retrofpn", "a.laz", "b.ply", "-o", "out"], ["a.laz", "b.ply"]),
    demo=(
        ["demo", "--data", FORMAT_1 / "set", "--steps", 1, "--out", "out"],
        ["baseline", "labelled.ply", "predictions.png", "report.html", "retrofpn"],
    ),
)


@pytest.fixture
def directory(tmp_path):
    write_las(tmp_path / "a.laz", *generate_scan())
    write_ply(tmp_path / "b.ply", create_ply_fields(*generate_scan()))
    return tmp_path


@contextlib.contextmanager
def limit_file_size(max_bytes):
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


@pytest.mark.parametrize("command", COMMANDS)
def test_command_succeeds_after_failed_write_and_kill(directory, command):
    arguments, output_names = COMMANDS[command]
    input_contents = {path: path.read_bytes() for path in directory.iterdir()}
    process = run_cli_with_file_size_limit(4096, *arguments, cwd=directory)
    assert (process.returncode, list_names(directory / "out")) == (1, [])
    assert process.stderr.splitlines()[-1].startswith("retrofpn: Cannot write out/"), process.stderr
    assert process.stderr.count("out/") == 1

    # predict is killed after the first of its two files.
    target_name = PENDING_DIRECTORY if command == "demo" else output_names[-1]
    process = run_cli_killed_before_publishing(f"out/{target_name}", *arguments, cwd=directory)
    assert process.returncode == -signal.SIGKILL
    assert list_names(directory / "out", "[!.]*") == (["a.laz"] if command == "predict" else [])
    assert list_names(directory / "out", ".partial-*")

    run_cli(*arguments, cwd=directory)
    assert list_names(directory / "out") == output_names
    assert {path: path.read_bytes() for path in input_contents} == input_contents


def test_repeated_demo_publishes_pending_outputs(directory):
    arguments, _ = COMMANDS["demo"]
    assert run_cli_killed_before_publishing("out/retrofpn", *arguments, cwd=directory).returncode == -signal.SIGKILL
    published_names = ["baseline", "labelled.ply", "predictions.png"]
    assert list_names(directory / "out", "[!.]*") == published_names
    assert "Its runs are now in out" in run_cli(*arguments, cwd=directory, check=False).stderr
    assert list_names(directory / "out") == [*published_names, "retrofpn"]
    assert "Retro-FPN" in run_cli("report", "out", cwd=directory).stdout


@pytest.mark.parametrize(
    ("input_name", "output_name"),
    [("a.laz", "set"), ("a.laz", "a.laz"), ("a.laz", "a.las"), ("b.ply", "b.ply"), ("c.bin", "c.label")],
)
def test_write_failure_is_detected_up_to_last_byte(directory, input_name, output_name):
    write_las(
        directory / "a.laz", *(np.concatenate([values] * 4) for values in generate_scan(stride=1))
    )  # several LAZ chunks
    np.ones((3000, 4), "<f4").tofile(directory / "c.bin")

    def write_output(output_directory):
        if output_name == "set":
            prepare_dataset([directory / input_name], output_directory / output_name, Progress(disable=True))
        else:
            with stage_output(output_directory / output_name) as staging_path:
                write_dummy_predictions(directory / input_name, staging_path)

    write_output(directory / "complete")
    largest_size = max(path.stat().st_size for path in directory.glob("complete/**/*") if path.is_file())
    for max_bytes in (largest_size // 8, largest_size // 2, largest_size - 1):
        with pytest.raises(OSError, match="Cannot write"), limit_file_size(max_bytes):
            write_output(directory / "failed")
        assert list_names(directory / "failed") == []
