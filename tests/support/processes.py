"""Running Python code and the command line in subprocesses."""

import os
import subprocess
import sys
from datetime import timedelta

import torch
from torch import distributed as dist


def run_python(*args, cwd=None, check=True, **env):
    """Run Python and return the completed process. A variable in `env` that is None is unset."""
    environment = {name: value for name, value in (os.environ | env).items() if value is not None}
    command = [sys.executable, *map(str, args)]
    process = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert not check or process.returncode == 0, process.stdout[-2000:] + process.stderr[-4000:]
    return process


def run_cli(*args, **options):
    """Run `retrofpn ARGS`, with the options of `run_python`."""
    return run_python("-m", "retrofpn_plugin", *args, **options)


def run_cli_after(prelude, *args, **options):
    """Run the source code `prelude`, then `retrofpn ARGS`, in one process. The exit code is not checked."""
    source = f"{prelude}\nfrom retrofpn_plugin.cli import main\nmain()"
    return run_python("-B", "-c", source, *args, check=False, **options)


def run_cli_with_file_size_limit(max_bytes, *args, **options):
    """Run the command so that writes beyond `max_bytes` in any file fail, as on a full disk."""
    prelude = f"import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, ({max_bytes}, {max_bytes}))"
    return run_cli_after(prelude, *args, **options)


def run_cli_killed_before_publishing(target, *args, **options):
    """Run the command, which gets SIGKILL just before it moves a complete output to the path `target`."""
    prelude = f"""
import os, signal, sys
def kill_before_publishing(event, args):
    if event in ("os.link", "os.rename") and str(args[1]) == {target!r}:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill_before_publishing)
"""
    return run_cli_after(prelude, *args, **options)


def run_on_two_ranks(function, directory, *args):
    """Return the results of `function(rank, *args)` from two gloo processes, which exchange files in `directory`."""
    torch.multiprocessing.spawn(_run_rank, (function, directory, args), nprocs=2)
    return [torch.load(directory / f"rank{rank}.pth") for rank in range(2)]


def _run_rank(rank, function, directory, args):
    torch.set_num_threads(1)
    store = dist.FileStore(str(directory / "store"), 2)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120))
    torch.save(function(rank, *args), directory / f"rank{rank}.pth")
    dist.destroy_process_group()
